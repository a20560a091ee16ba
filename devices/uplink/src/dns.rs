//! As much of DNS as a guest's resolver needs: one question, answered with IPv4 addresses or none.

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
