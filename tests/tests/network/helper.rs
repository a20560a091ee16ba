//! `coppice-net` on its own, given packets that no kernel would send.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use coppice_uplink::link::{self, Link, MAX_MESSAGE, Message, Note};
use coppice_uplink::{Body, Flow, GUEST, MAX_CONNECTIONS, Packet, Policy};

use crate::support::*;

/// Where a TCP segment's flags are, behind an IPv4 header.
const FLAGS: usize = 20 + 13;
const SYN: u8 = 2;

fn with_helper(test: impl FnOnce(&OwnedFd)) {
    let (control, theirs) = link::pair().unwrap();
    let helper = Command::new(binary("coppice-net")).stdin(theirs).stderr(Stdio::piped()).spawn();
    test(&control);
    drop(control);
    let ended = helper.unwrap().wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");
}

fn open(control: &OwnedFd) -> Link {
    let link = Link::open(control).unwrap();
    link.send(&Message::Note(Note::Policy(Policy::list(&[PUBLIC]).unwrap()))).unwrap();
    link
}

fn flow(port: u16) -> Flow {
    Flow { from: (GUEST, port).into(), to: format!("{PUBLIC}:7").parse().unwrap() }
}

fn syn(port: u16) -> Vec<u8> {
    let mut packet = flow(port).reset(0).unwrap();
    packet[FLAGS] = SYN;
    packet
}

/// A worker takes no more until its answers are read, so those are dropped if need be.
fn send(link: &Link, packet: &[u8]) {
    wait_until("room on the link", || {
        let sent = link.send(&Message::Packet(packet)).is_ok();
        while !sent && link.receive(&mut [0; 4096]).unwrap().is_some() {}
        sent
    });
}

/// Whether a connection from this port is accepted, and the reasons for any denials meanwhile.
fn connects(link: &Link, port: u16) -> (bool, Vec<String>) {
    let mut reasons = Vec::new();
    let buffer = &mut vec![0; MAX_MESSAGE];
    let syn = syn(port);
    send(link, &syn);
    loop {
        let readable = rustix::event::PollFlags::IN;
        let patience = scaled(30.0).try_into().unwrap();
        let ready =
            rustix::event::poll(&mut [rustix::event::PollFd::new(link, readable)], Some(&patience));
        assert_eq!(ready, Ok(1));
        match link.receive(buffer).unwrap().unwrap() {
            Message::Note(Note::Denied(denial)) => reasons.push(denial.reason),
            Message::Packet(packet) => match Packet::parse(packet) {
                Some(Packet { flow, body: Body::Tcp(segment), .. }) if flow.to.port() == port => {
                    return (segment.syn(), reasons);
                }
                _ => {}
            },
            Message::Note(_) => {}
        }
    }
}

#[test]
fn a_guest_that_fills_or_stalls_its_worker_takes_nothing_from_another() {
    with_internet(|internet| {
        with_helper(|control| {
            let greedy = open(control);
            let modest = open(control);
            assert!((1..=MAX_CONNECTIONS as u16).all(|port| connects(&greedy, port).0));
            let (accepted, reasons) = connects(&greedy, 9000);
            assert!(
                !accepted && reasons == ["the sandbox has 512 connections open"],
                "{reasons:?}"
            );

            // It reads none of the refusals, so its worker comes to wait, and to read no more.
            let mut refused = 0;
            let flood = syn(9000);
            wait_until("the link to stay full", || {
                refused =
                    if greedy.send(&Message::Packet(&flood)).is_ok() { 0 } else { refused + 1 };
                while greedy.send(&Message::Packet(&flood)).is_ok() {}
                refused == 10
            });
            assert!(connects(&modest, 1).0);

            drop(greedy);
            wait_until("its connections to end", || internet.echoing() == 1);
        });
    });
}

#[test]
fn damaged_packets_harm_no_worker_and_reach_nothing_unlisted() {
    with_internet(|internet| {
        with_helper(|control| {
            let link = open(control);
            let mut rng = Rng(1);
            assert!((1..=4).all(|port| connects(&link, port).0));
            for _ in 0..20_000 {
                let port = 1 + rng.below(4) as u16;
                let mut packet = if rng.below(4) == 0 {
                    flow(port).datagram(&[1; 20]).unwrap()
                } else {
                    syn(port)
                };
                for _ in 0..rng.below(6) {
                    let at = rng.below(packet.len() as u64) as usize;
                    packet[at] = rng.below(256) as u8;
                }
                send(&link, &packet);
            }
            assert!(connects(&link, 0x1234).0);
            assert!(internet.reached().iter().all(|address| address == PUBLIC));
        });
    });
}
