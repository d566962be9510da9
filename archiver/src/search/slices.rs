//! Finds what matches in one file. The packets themselves are read only where a strand has to be cut at some time.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::Sha256;

use super::catalog::File;
use crate::{
    contents::{
        self, PACKETS,
        actor::Actor,
        scanner::{HEAD_BYTES, Head, Scanner},
        seals::{HashingReader, Seals, describe_unusable},
    },
    index::piece::{Activity, Builder, Piece, Strand, Tally, Volume},
    query::{Known, Query},
    seal::manifest,
    times::{MINUTE_NS, SECOND_NS},
};

pub struct Judge<'a> {
    pub seals: &'a Seals,
    pub query: &'a Query,
    pub cuts_ns: &'a [u64],
}

/// The matching parts of one piece's strands, in the order in which they began.
pub struct Slices {
    pub actors: Vec<Activity>,
    pub strands: Vec<Strand>,
}

impl Judge<'_> {
    /// `take` also gets the reader of the packet file, which `cut` opens if it needs to. A sealed file that is read at
    /// all is read whole and checked, so the caller must discard what `take` received if this fails.
    fn each_piece(
        &self,
        file: &File,
        mut take: impl FnMut(&Piece, &mut Option<HashingReader>) -> Result<()>,
    ) -> Result<()> {
        let (is_sealed, mut reader) = (file.unsealed_bytes.is_none(), None);
        let scanned;
        let pieces = match &file.pieces {
            Some(pieces) => pieces,
            None => {
                let mut builder = Builder::default();
                self.seals.read_file(&file.host, &file.stem, PACKETS, |sealed| {
                    sealed.scan_packets(Scanner::default(), Sha256::default(), |packet| builder.add(packet))
                })?;
                scanned = builder.take_pieces();
                &scanned
            }
        };
        pieces.iter().try_for_each(|piece| take(piece, &mut reader))?;
        match reader {
            _ if !is_sealed => Ok(()),
            Some(reader) => self.seals.read_file(&file.host, &file.stem, PACKETS, |sealed| reader.check_rest(sealed)),
            None => self.check_presence(file),
        }
    }

    /// An answer from the index must not describe evidence that has been deleted.
    fn check_presence(&self, file: &File) -> Result<()> {
        for extension in [PACKETS, manifest::EXTENSION] {
            let path = contents::path(&self.seals.root, &file.host, &file.stem, extension);
            path.symlink_metadata().with_context(|| describe_unusable(&path))?;
        }
        Ok(())
    }

    /// No slice spans a cut, or a multiple of the step.
    pub fn slices(&self, file: &File, step_ns: u64) -> Result<Vec<Slices>> {
        let mut found = Vec::new();
        self.each_piece(file, |piece, reader| {
            found.push(self.slices_of(file, piece, step_ns, reader)?);
            Ok(())
        })?;
        Ok(found)
    }

    fn slices_of(
        &self,
        file: &File,
        piece: &Piece,
        step_ns: u64,
        reader: &mut Option<HashingReader>,
    ) -> Result<Slices> {
        let actors = piece.actors()?;
        let verdicts: Vec<_> = actors.iter().map(|(actor, _)| self.query.holds(&file.known(Some(actor)))).collect();
        let verdict = |Strand { actor, flow, tally, .. }: &Strand| match verdicts.get(*actor) {
            Some(None) => self.query.holds(&Known {
                flow: Some(flow),
                times_ns: [tally.first_ns, tally.last_ns],
                ..file.known(Some(&actors[*actor].0))
            }),
            settled => settled.copied().unwrap_or(Some(false)),
        };
        let all = if verdicts.iter().all(|verdict| *verdict == Some(false)) { Vec::new() } else { piece.strands()? };
        let (mut strands, mut parts) = (Vec::new(), Vec::new());
        for (place, strand) in all.iter().enumerate() {
            match verdict(strand) {
                Some(false) => {}
                Some(true) if strand.tally.first_ns / step_ns == strand.tally.last_ns / step_ns => {
                    strands.push(*strand)
                }
                _ => {
                    parts.resize(all.len(), None);
                    parts[place] = Some(Vec::new());
                }
            }
        }
        if !parts.is_empty() {
            let path = file.path(&self.seals.root);
            let advice = if file.unsealed_bytes.is_some() {
                "it is being written again: repeat this"
            } else {
                "run pidcap verify"
            };
            self.cut(&path, reader, piece, (&all, step_ns), &mut parts)
                .with_context(|| format!("cannot read {path:?} ({advice})"))?;
            let cut = all
                .iter()
                .zip(parts)
                .flat_map(|(strand, parts)| parts.into_iter().flatten().map(|tally| Strand { tally, ..*strand }));
            strands.extend(cut.filter(|part| verdict(part) == Some(true)));
            strands.sort_by_key(|strand| strand.tally.first_ns);
        }
        Ok(Slices { actors, strands })
    }

    /// Tallies anew, a part for each interval, the strands that have a list of parts.
    fn cut(
        &self,
        path: &Path,
        reader: &mut Option<HashingReader>,
        piece: &Piece,
        (strands, step_ns): (&[Strand], u64),
        parts: &mut [Option<Vec<Tally>>],
    ) -> Result<()> {
        let packets = match reader {
            Some(reader) => reader,
            none => none.insert(HashingReader::new(contents::open_packets(path)?)),
        };
        let interval = |time_ns: u64| (time_ns / step_ns, self.cuts_ns.partition_point(|&cut| cut <= time_ns));
        for (place, sender, position) in piece.positions()?.iter() {
            let Some(Some(parts)) = parts.get_mut(place) else { continue };
            let mut head = [0; HEAD_BYTES];
            packets.read_at(position, &mut head)?;
            let (Head { time_ns, wire_bytes, .. }, whole) = (Head::read(&head), strands[place].tally);
            ensure!((whole.first_ns..=whole.last_ns).contains(&time_ns), "it is not what was indexed");
            let tally = Tally::of_one(time_ns, sender, wire_bytes);
            match parts.last_mut().filter(|part| interval(part.first_ns) == interval(time_ns)) {
                Some(part) => part.add(&tally),
                None => parts.push(tally),
            }
        }
        Ok(())
    }

    /// Each process's matching traffic, by the number of its step. The step is in whole seconds.
    pub fn volumes(
        &self,
        file: &File,
        step_ns: u64,
        by_flow: bool,
        mut take: impl FnMut(&Actor, Vec<(u64, Volume)>),
    ) -> Result<()> {
        let add = |steps: &mut Vec<(u64, Volume)>, time_ns: u64, volume| match steps.last_mut() {
            Some((step, sum)) if *step == time_ns / step_ns => *sum += volume,
            _ => steps.push((time_ns / step_ns, volume)),
        };
        self.each_piece(file, |piece, reader| {
            let Slices { actors, strands } = match by_flow {
                true => self.slices_of(file, piece, step_ns, reader)?,
                false => Slices { actors: piece.actors()?, strands: Vec::new() },
            };
            let mut found = vec![Vec::new(); actors.len()];
            strands.iter().for_each(|it| add(&mut found[it.actor], it.tally.first_ns, it.tally.total()));
            for ((actor, seconds), steps) in actors.iter().zip(&mut found).filter(|_| !by_flow) {
                let holds = |times_ns| self.query.holds(&Known { times_ns, ..file.known(Some(actor)) });
                let throughout = self.query.holds(&file.known(Some(actor)));
                for &(second, volume) in seconds {
                    let time_ns = file.minute * MINUTE_NS + u64::from(second) * SECOND_NS;
                    if throughout.or_else(|| holds([time_ns; 2])) == Some(true) {
                        add(steps, time_ns, volume);
                    }
                }
            }
            actors
                .iter()
                .zip(found)
                .filter(|(_, steps)| !steps.is_empty())
                .for_each(|((actor, _), steps)| take(actor, steps));
            Ok(())
        })
    }
}
