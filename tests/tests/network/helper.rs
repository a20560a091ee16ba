//! `coppice-net` on its own, given packets that no kernel would send.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use coppice_uplink::link::{self, Links, MAX_MESSAGE, Message, Note, Report};
use coppice_uplink::{Body, Flow, GUEST, MAX_CONNECTIONS, Packet, Policy, Proxy};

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

fn open(control: &OwnedFd) -> Links {
    let links = Links::open(control).unwrap();
    links.rules.send(&Message::Note(Note::Policy(Policy::list(&[PUBLIC]).unwrap()))).unwrap();
    links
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
fn send(Links { traffic: link, .. }: &Links, packet: &[u8]) {
    wait_until("room on the link", || {
        let sent = link.send(&Message::Packet(packet)).is_ok();
        while !sent && link.receive(&mut [0; 4096]).unwrap().is_some() {}
        sent
    });
}

/// Whether a connection from this port is accepted, and the reasons for any denials meanwhile.
fn connects(links: &Links, port: u16) -> (bool, Vec<String>) {
    let link = &links.traffic;
    let mut reasons = Vec::new();
    let buffer = &mut vec![0; MAX_MESSAGE];
    let syn = syn(port);
    send(links, &syn);
    loop {
        let readable = rustix::event::PollFlags::IN;
        let patience = scaled(30.0).try_into().unwrap();
        let ready =
            rustix::event::poll(&mut [rustix::event::PollFd::new(link, readable)], Some(&patience));
        assert_eq!(ready, Ok(1));
        match link.receive(buffer).unwrap().unwrap() {
            Message::Note(Note::Report(Report::Denied(denial))) => reasons.push(denial.reason),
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
                refused = if greedy.traffic.send(&Message::Packet(&flood)).is_ok() {
                    0
                } else {
                    refused + 1
                };
                while greedy.traffic.send(&Message::Packet(&flood)).is_ok() {}
                refused == 10
            });
            assert!(connects(&modest, 1).0);

            drop(greedy);
            wait_until("its connections to end", || internet.echoing() == 1);
        });
    });
}

#[test]
fn a_policy_that_comes_among_the_packets_opens_nothing() {
    with_internet(|_| {
        with_helper(|control| {
            let links = Links::open(control).unwrap();
            let policy = Message::Note(Note::Policy(Policy::list(&[PUBLIC]).unwrap()));
            links.traffic.send(&policy).unwrap();
            assert!(!connects(&links, 1).0);
            links.rules.send(&policy).unwrap();
            assert!(connects(&links, 2).0);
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

#[test]
fn a_guest_that_resets_and_tries_again_gets_no_connection_to_the_proxy_itself() {
    with_internet(|_| {
        with_helper(|control| {
            // It takes connections, and consents to nothing.
            let _proxy = std::net::TcpListener::bind("127.0.0.1:3128").unwrap();
            let links = open(control);
            let proxy = Proxy::new("127.0.0.1:3128", "").unwrap();
            links.rules.send(&Message::Note(Note::Proxy(proxy))).unwrap();
            for port in 1..=20 {
                for packet in [syn(port), flow(port).reset(0).unwrap(), syn(port)] {
                    links.traffic.send(&Message::Packet(&packet)).unwrap();
                }
            }
            std::thread::sleep(scaled(0.3));
            let buffer = &mut vec![0; MAX_MESSAGE];
            while let Some(message) = links.traffic.receive(buffer).unwrap() {
                assert!(!matches!(message, Message::Packet(packet) if packet[FLAGS] & SYN != 0));
            }
        });
    });
}
