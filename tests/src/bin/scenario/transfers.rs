//! Ways to move data other than read and write.

use std::{
    io::{IoSlice, Write},
    os::fd::{AsRawFd, OwnedFd},
};

use io_uring::{IoUring, opcode, squeue, types::Fd};
use nix::{
    fcntl::{SpliceFFlags, splice},
    sys::socket::{ControlMessage, MsgFlags, sendmsg},
    unistd::pipe,
};
use pidcap_tests::truth::MARK_BYTES;

use crate::case::*;

crate::cases![sendfile, spliced, uring, segmentation_offload];

fn sendfile(c: &Case) {
    for socket in c.both_kinds() {
        in_child(|| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&c.mine()).unwrap();
            assert_eq!(nix::sys::sendfile::sendfile(&socket, &file, Some(&mut 0), MARK_BYTES), Ok(MARK_BYTES));
        });
        c.receive(&socket);
    }
}

fn spliced(c: &Case) {
    let ([stream, _], (out, into)) = (c.both_kinds(), pipe().unwrap());
    let transfer = |from: &OwnedFd, to: &OwnedFd| {
        assert_eq!(splice(from, None, to, None, MARK_BYTES, SpliceFFlags::empty()), Ok(MARK_BYTES))
    };
    in_child(|| {
        write(&into, &c.mine());
        transfer(&out, &stream);
    });
    in_child(|| {
        transfer(&stream, &into);
        c.receive(&out);
    });
    c.round_trip(&stream);
}

fn complete(entry: squeue::Entry) {
    let mut ring = IoUring::new(2).unwrap();
    // SAFETY: the caller's buffer outlives the wait below.
    unsafe { ring.submission().push(&entry).unwrap() };
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), MARK_BYTES as i32);
}

fn uring(c: &Case) {
    for socket in c.both_kinds() {
        // In the submitter's own call, and on a worker thread.
        for flags in [squeue::Flags::empty(), squeue::Flags::ASYNC] {
            let fd = Fd(socket.as_raw_fd());
            in_child(|| {
                let mark = c.mine();
                complete(opcode::Send::new(fd, mark.as_ptr(), mark.len() as u32).build().flags(flags));
            });
            in_child(|| {
                let mut mark = [0; MARK_BYTES];
                complete(opcode::Recv::new(fd, mark.as_mut_ptr(), mark.len() as u32).build().flags(flags));
                c.got(&mark);
            });
        }
    }
}

fn segmentation_offload(c: &Case) {
    let [_, socket] = c.both_kinds();
    in_child(|| {
        let (payload, size) = ([c.mine(), c.mine(), c.mine()].concat(), MARK_BYTES as u16);
        sendmsg::<()>(
            socket.as_raw_fd(),
            &[IoSlice::new(&payload)],
            &[ControlMessage::UdpGsoSegments(&size)],
            MsgFlags::empty(),
            None,
        )
        .unwrap();
    });
    (0..3).for_each(|_| in_child(|| c.receive(&socket)));
}
