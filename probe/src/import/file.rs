//! Reads a pcap or pcapng file, gzipped or not, as Ethernet frames.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read, Seek},
    ops::ControlFlow,
};

use anyhow::{Context, Result, bail};
use flate2::read::MultiGzDecoder;
use pcap_file::{
    pcap::{PcapReader, PcapTsResolution},
    pcapng::{
        Block, PcapNgReader,
        blocks::{enhanced_packet::EnhancedPacketOption, interface_description::InterfaceDescriptionOption},
    },
};

use super::link::{self, Framed};

const GZIP: [u8; 2] = [0x1f, 0x8b];
const PCAPNG: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
const NOT_A_CAPTURE: &str = "it is no pcap or pcapng file, or ends within its header: give one, plain or gzipped";

pub struct Packet<'a> {
    pub utc_ns: u64,
    /// Its number among those of its section, and its name.
    pub interface: (u32, &'a str),
    pub framed: Framed<'a>,
    pub wire_bytes: u32,
}

/// Keeps back an error until all that came before it has been read, which a reader that fills a buffer would lose.
struct UntilError<'a, R>(R, &'a mut Option<io::Error>);

impl<R: Read> Read for UntilError<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_some() {
            return Ok(0);
        }
        self.0.read(buffer).or_else(|error| {
            *self.1 = Some(error);
            Ok(0)
        })
    }
}

/// From the file's start, until `take` breaks. Returns what is wrong with its end, if anything is.
pub fn read(mut file: &File, take: impl FnMut(Packet) -> Result<ControlFlow<()>>) -> Result<Option<String>> {
    file.rewind()?;
    let (mut file, mut fault, mut magic) = (BufReader::new(file), None, [0; 4]);
    let plain: Box<dyn Read> =
        if file.fill_buf()?.starts_with(&GZIP) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut plain = UntilError(plain, &mut fault);
    plain.read_exact(&mut magic).ok().context(NOT_A_CAPTURE)?;
    let whole = Cursor::new(magic).chain(plain);
    let damage = if magic == PCAPNG { read_pcapng(whole, take) } else { read_pcap(whole, take) }?;
    let damage = fault.map(anyhow::Error::from).or(damage);
    Ok(damage.map(|damage| {
        let is_short = damage
            .chain()
            .any(|cause| cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof));
        if is_short { "cut short".to_owned() } else { format!("damaged ({})", format!("{damage:#}").escape_default()) }
    }))
}

fn packet<'a>(
    utc_ns: u128,
    interface: (u32, &'a str),
    (link_type, data): (u32, &'a [u8]),
    wire_bytes: u32,
) -> Result<Packet<'a>> {
    let Some(framed) = link::frame(link_type, data) else {
        bail!("its link type is {link_type}: convert it to Ethernet, Linux cooked or raw IP")
    };
    let wire_bytes = (wire_bytes as usize).max(data.len()) - (data.len() - framed.rest.len()) + framed.header().len();
    let utc_ns = i64::try_from(utc_ns).context("it has a time after the year 2262: mend that with editcap -t")? as u64;
    Ok(Packet { utc_ns, interface, framed, wire_bytes: wire_bytes.min(i32::MAX as usize) as u32 })
}

fn read_pcap(
    plain: impl Read,
    mut take: impl FnMut(Packet) -> Result<ControlFlow<()>>,
) -> Result<Option<anyhow::Error>> {
    let mut reader = PcapReader::new(plain).ok().context(NOT_A_CAPTURE)?;
    let header = reader.header();
    // The upper bits tell of a frame check sequence.
    let link_type = u32::from(header.datalink) & 0xffff;
    let unit_ns = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    while let Some(next) = reader.next_raw_packet() {
        let raw = match next {
            Ok(raw) => raw,
            Err(damage) => return Ok(Some(damage.into())),
        };
        let utc_ns = u128::from(raw.ts_sec) * 1_000_000_000 + u128::from(raw.ts_frac) * unit_ns;
        if take(packet(utc_ns, (0, ""), (link_type, &raw.data), raw.orig_len)?)?.is_break() {
            break;
        }
    }
    Ok(None)
}

fn read_pcapng(
    plain: impl Read,
    mut take: impl FnMut(Packet) -> Result<ControlFlow<()>>,
) -> Result<Option<anyhow::Error>> {
    let (mut reader, mut time) = (PcapNgReader::new(plain).ok().context(NOT_A_CAPTURE)?, None);
    while let Some(next) = reader.next_block() {
        let (block, state) = match next {
            Ok(next) => next,
            Err(damage) => return Ok(Some(damage.into())),
        };
        let (number, stamp, data, wire_bytes, options) = match &block {
            Block::EnhancedPacket(it) => {
                (it.interface_id, Some(it.timestamp), &it.data, it.original_len, &it.options[..])
            }
            Block::Packet(it) => (it.interface_id.into(), Some(it.timestamp), &it.data, it.original_len, &[][..]),
            // It has no time, and gets that of the packet before.
            Block::SimplePacket(it) => (0, None, &it.data, it.original_len, &[][..]),
            _ => continue,
        };
        time = stamp.or(time);
        let Some(interface) = state.interfaces().get(number as usize) else {
            return Ok(Some(anyhow::anyhow!("a packet has no interface")));
        };
        let name = interface.options.iter().find_map(|option| match option {
            InterfaceDescriptionOption::IfName(name) => Some(&**name),
            _ => None,
        });
        let (utc_ns, link) = (time.unwrap_or_default().as_nanos(), (interface.linktype.into(), &**data));
        let mut packet = packet(utc_ns, (number, name.unwrap_or_default()), link, wire_bytes)?;
        for option in options {
            if let EnhancedPacketOption::Flags(flags) = option
                && matches!(flags & 3, 1 | 2)
            {
                packet.framed.is_outbound = Some(flags & 3 == 2);
            }
        }
        if take(packet)?.is_break() {
            break;
        }
    }
    Ok(None)
}
