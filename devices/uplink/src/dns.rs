//! As much of DNS as a guest's resolver needs: one question, answered with IPv4 addresses, with
//! another server's records, or with none.

use std::fmt::Write;
use std::net::Ipv4Addr;

/// The resolver's port.
pub const PORT: u16 = 53;
const HEADER: usize = 12;
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
/// With the longest name, these fit in the 512 bytes that any resolver takes.
const MAX_ADDRESSES: usize = 8;
const TTL_SECONDS: u8 = 30;
const A: u8 = 1;
const PTR: u8 = 12;
const INTERNET: u8 = 1;
/// NS, CNAME, SOA, MX, TXT, SRV, NAPTR, SSHFP, TLSA and CAA: the usual types that hold no address.
const RELAYED: [u16; 10] = [2, 5, 6, 15, 16, 33, 35, 44, 52, 257];
/// The most that any resolver takes in a datagram.
const MAX_DATAGRAM: usize = 512;
const TRUNCATED: u8 = 0x02;

/// A guest's question.
#[derive(Debug)]
pub struct Query {
    /// In lower case. Bytes that no host's name has are escaped, so it is safe to show.
    pub name: String,
    /// The header and the question, which ends in its type and class.
    asked: Vec<u8>,
}

/// What a guest is told.
#[derive(Clone, Copy, Debug)]
pub enum Answer<'a> {
    /// The name has these addresses, or nothing of the type that was asked for.
    Found(&'a [Ipv4Addr]),
    /// It is worth asking again.
    Failed,
    /// Also the answer to a denied name: it is the one at which every resolver gives up at once.
    NoSuchName,
}

/// Whether this is a host's name in lower case, and nothing that could be read as an address.
pub fn is_name(name: &str) -> bool {
    let is_label =
        |label: &str| (1..=MAX_LABEL).contains(&label.len()) && label.bytes().all(is_plain);
    let last = name.rsplit('.').next().unwrap_or_default();
    let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    name.len() <= MAX_NAME && name.split('.').all(is_label) && !is_number
}

fn is_plain(byte: u8) -> bool {
    matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_')
}

impl Query {
    /// `None` for anything but a standard query with one question.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let [_, _, 0..8, _, 0, 1, ..] = message else { return None };
        let mut name = String::new();
        let mut at = HEADER;
        while let len @ 1.. = usize::from(*message.get(at)?) {
            if len > MAX_LABEL || at + len > HEADER + MAX_NAME {
                return None;
            }
            name.extend((at > HEADER).then_some('.'));
            for byte in message.get(at + 1..=at + len)?.to_ascii_lowercase() {
                if is_plain(byte) {
                    name.push(byte.into());
                } else {
                    write!(name, "\\{byte:03}").ok()?;
                }
            }
            at += 1 + len;
        }
        Some(Self { name, asked: message.get(..at + 5)?.into() })
    }

    /// Whether it asks for IPv4 addresses.
    pub fn wants_addresses(&self) -> bool {
        self.asked.ends_with(&[0, A, 0, INTERNET])
    }

    /// Whether it asks for an address's name, as many programs do unbidden.
    pub fn is_reverse(&self) -> bool {
        self.asked.ends_with(&[0, PTR, 0, INTERNET]) && self.name.ends_with(".arpa")
    }

    /// Its type, if it is one that the host's name servers answer.
    pub fn relayed_type(&self) -> Option<u16> {
        let [.., high, low, 0, INTERNET] = self.asked[..] else { return None };
        Some(u16::from_be_bytes([high, low])).filter(|kind| RELAYED.contains(kind))
    }

    /// The answer with the records of a server's reply to the same question, but for the additional
    /// ones, which have addresses.
    pub fn relay(&self, reply: &[u8]) -> Vec<u8> {
        match (reply.get(3).map(|flags| flags & 0xf), self.records_in(reply)) {
            (Some(0), Some(records)) => {
                let mut message = self.answer(Answer::Found(&[]));
                message[6..8].copy_from_slice(&reply[6..8]);
                // They keep their offsets, to which their names may point.
                message.extend(records);
                message
            }
            (Some(3), _) => self.answer(Answer::NoSuchName),
            _ => self.answer(Answer::Failed),
        }
    }

    fn records_in<'a>(&self, reply: &'a [u8]) -> Option<&'a [u8]> {
        let number = |at: usize| Some(u16::from_be_bytes(*reply.get(at..)?.first_chunk()?));
        let start = self.asked.len();
        if !reply.get(HEADER..start)?.eq_ignore_ascii_case(&self.asked[HEADER..]) {
            return None;
        }
        let mut at = start;
        for _ in 0..number(6)? {
            while let len @ 1..=MAX_LABEL = usize::from(*reply.get(at)?) {
                at += 1 + len;
            }
            // The name ends with a zero or a pointer. Then come a type, a class and a time to live.
            at += if reply[at] == 0 { 1 } else { 2 } + 8;
            at += 2 + usize::from(number(at)?);
        }
        reply.get(start..at)
    }

    /// Its answer for UDP, which may only say to ask again over TCP.
    pub fn fit_in_datagram(&self, answer: Vec<u8>) -> Vec<u8> {
        if answer.len() <= MAX_DATAGRAM {
            return answer;
        }
        let mut message = self.answer(Answer::Found(&[]));
        message[2] |= TRUNCATED;
        message
    }

    /// The message that answers it.
    pub fn answer(&self, answer: Answer<'_>) -> Vec<u8> {
        const RESPONSE: u8 = 0x80;
        const RECURSION_DESIRED: u8 = 0x01;
        const RECURSION_AVAILABLE: u8 = 0x80;
        let (code, addresses) = match answer {
            Answer::Found(addresses) => (0, &addresses[..addresses.len().min(MAX_ADDRESSES)]),
            Answer::Failed => (2, &[][..]),
            Answer::NoSuchName => (3, &[][..]),
        };
        let mut message = self.asked.clone();
        message[2] = RESPONSE | message[2] & RECURSION_DESIRED;
        message[3] = RECURSION_AVAILABLE | code;
        message[6..HEADER].copy_from_slice(&[0, addresses.len() as u8, 0, 0, 0, 0]);
        for address in addresses {
            // The name is a pointer to the question's.
            message.extend([0xc0, HEADER as u8, 0, A, 0, INTERNET, 0, 0, 0, TTL_SECONDS, 0, 4]);
            message.extend(address.octets());
        }
        message
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_relayed_answer_has_the_records_and_nothing_after_them(
            texts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..200), 0..5),
            at: usize,
            damage: u8,
        ) {
            let query = Query::parse(b"id\x01\0\0\x01\0\0\0\0\0\0\x01A\0\0\x10\0\x01").unwrap();
            let mut answer = query.answer(Answer::Found(&[]));
            answer[7] = texts.len() as u8;
            for text in texts {
                answer.extend([1, b'b', 0xc0, 12, 0, 16, 0, 1, 0, 0, 0, 9, 0, text.len() as u8]);
                answer.extend(text);
            }
            let mut reply = [&answer[..], b"additional"].concat();
            reply[..2].fill(0);
            reply[13] = b'a';
            prop_assert_eq!(&query.relay(&reply), &answer);
            prop_assert_eq!(query.relay(&reply[..at % answer.len()]), query.answer(Answer::Failed));
            reply[at % answer.len()] = damage;
            prop_assert!(query.fit_in_datagram(query.relay(&reply)).len() <= MAX_DATAGRAM);
        }

        #[test]
        fn a_name_is_read_as_its_labels_have_it_or_is_no_hosts_name(
            labels in prop::collection::vec("[a-zA-Z]{1,63}|[a.\\\\\0é]{1,3}", 0..6),
            cut: usize,
        ) {
            let mut message = vec![7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
            for label in &labels {
                message.extend([label.len() as u8].iter().chain(label.as_bytes()));
            }
            message.extend([0, 0, A, 0, INTERNET]);
            prop_assert!(Query::parse(&message[..cut % message.len()]).is_none());
            let query = Query::parse(&message);
            let joined = labels.join(".").to_ascii_lowercase();
            prop_assert_eq!(query.is_some(), joined.len() <= MAX_NAME);
            if let Some(query) = query {
                let plain = labels.iter().all(|label| label.bytes().all(|b| b.is_ascii_alphabetic()));
                prop_assert_eq!(is_name(&query.name), plain && !labels.is_empty());
                prop_assert!(!plain || query.name == joined);
                prop_assert!(query.answer(Answer::Found(&[Ipv4Addr::LOCALHOST; 99])).len() <= 512);
            }
        }
    }
}
