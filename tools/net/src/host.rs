//! What the host knows: the addresses and other records of a name, and its own addresses.

use std::ffi::{CString, c_char, c_int};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;
use std::ptr::{null, null_mut};

pub const HOSTS: &str = "/etc/hosts";
/// More of a name's addresses than this are never tried.
const MAX_ADDRESSES: usize = 16;
/// A longer reply is cut short, and then counts as a failure.
const MAX_REPLY: u16 = 8 << 10;

/// The outcome of a lookup.
#[derive(Clone)]
pub enum Found {
    /// In [`HOSTS`].
    Listed(Vec<IpAddr>),
    /// By a name server.
    Served(Vec<IpAddr>),
    /// A name server's whole reply about records of another type.
    Records(Vec<u8>),
    NoSuchName,
    Failed,
}

impl Found {
    pub fn addresses(&self) -> &[IpAddr] {
        match self {
            Self::Listed(addresses) | Self::Served(addresses) => addresses,
            _ => &[],
        }
    }
}

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    fn res_mkquery(
        operation: c_int,
        name: *const c_char,
        class: c_int,
        kind: c_int,
        data: *const u8,
        data_len: c_int,
        record: *const u8,
        query: *mut u8,
        room: c_int,
    ) -> c_int;
    fn res_send(query: *const u8, len: c_int, reply: *mut u8, room: c_int) -> c_int;
}

/// The other services of `nsswitch.conf` are shared libraries, which this program cannot load.
pub fn use_only_dns() {
    // SAFETY: both are C strings, and no lookup is under way.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"dns".as_ptr()) };
}

/// Blocks for as long as the host's name servers take.
pub fn look_up(name: &str) -> Found {
    let listed = File::open(HOSTS).map(|file| listed_in(BufReader::new(file), name));
    if let Some(addresses) = listed.ok().filter(|addresses| !addresses.is_empty()) {
        return Found::Listed(in_order(addresses));
    }
    match ask_servers(name) {
        Ok(addresses) => Found::Served(in_order(addresses)),
        Err(libc::EAI_NONAME | libc::EAI_NODATA) => Found::NoSuchName,
        Err(_) => Found::Failed,
    }
}

/// Blocks as [`look_up`] does. No search domain is tried.
pub fn look_up_records(name: &str, kind: u16) -> Found {
    const STANDARD: c_int = 0;
    const INTERNET: c_int = 1;
    const MAX_QUERY: u16 = 512;
    let Ok(name) = CString::new(name) else { return Found::NoSuchName };
    let mut query = [0; MAX_QUERY as usize];
    let mut reply = vec![0; MAX_REPLY.into()];
    // SAFETY: the name is a C string, each buffer has the room that is given, and the resolver's
    // state is the thread's own.
    let len = unsafe {
        let query = query.as_mut_ptr();
        match res_mkquery(
            STANDARD,
            name.as_ptr(),
            INTERNET,
            kind.into(),
            null(),
            0,
            null(),
            query,
            MAX_QUERY.into(),
        ) {
            ..0 => return Found::NoSuchName,
            len => res_send(query, len, reply.as_mut_ptr(), MAX_REPLY.into()),
        }
    };
    usize::try_from(len)
        .map_or(Found::Failed, |len| Found::Records(reply[..len.min(reply.len())].into()))
}

/// IPv4 goes first, since a host that lacks it finds out at once.
fn in_order(mut addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

fn listed_in(hosts: impl BufRead, name: &str) -> Vec<IpAddr> {
    let address_on = |line: Vec<u8>| {
        let line = String::from_utf8_lossy(&line);
        let mut words = line.trim_start_matches('\u{feff}').split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|word| word.trim_end_matches('.').eq_ignore_ascii_case(name)).then_some(address)
    };
    hosts.split(b'\n').map_while(Result::ok).filter_map(address_on).collect()
}

/// The standard library would not say whether a failure is final.
fn ask_servers(name: &str) -> Result<Vec<IpAddr>, c_int> {
    let name = CString::new(name).map_err(|_| libc::EAI_NONAME)?;
    let mut first = null_mut();
    // SAFETY: zeros are valid hints, and the list is read only between its making and its freeing.
    unsafe {
        let hints = libc::addrinfo { ai_socktype: libc::SOCK_STREAM, ..std::mem::zeroed() };
        match libc::getaddrinfo(name.as_ptr(), null_mut(), &raw const hints, &raw mut first) {
            0 => {}
            error => return Err(error),
        }
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ai_next.as_ref());
        let addresses = entries.filter_map(|entry| address_at(entry.ai_addr)).collect();
        libc::freeaddrinfo(first);
        Ok(addresses)
    }
}

/// The addresses of the host's interfaces.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let mut first = null_mut();
    // SAFETY: the list is read only between its making and its freeing.
    unsafe {
        if libc::getifaddrs(&raw mut first) != 0 {
            return Err(io::Error::last_os_error());
        }
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let addresses = entries.filter_map(|entry| address_at(entry.ifa_addr)).collect();
        libc::freeifaddrs(first);
        Ok(addresses)
    }
}

/// # Safety
///
/// The pointer is null, or to a whole socket address of the family that it names.
unsafe fn address_at(socket: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the family says which structure it is.
    unsafe {
        match c_int::from(socket.as_ref()?.sa_family) {
            libc::AF_INET => {
                Some((*socket.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => Some((*socket.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_file_is_read_as_people_save_it() {
        let hosts = b"\xef\xbb\xbf10.0.0.1\tother Index.\r\n# 10.0.0.2 index\n10.0.0.3 a # index\n\
            \xff index\n10.0.0.4 index.example\n  fd00::5 index";
        let expected: [IpAddr; 2] = ["10.0.0.1", "fd00::5"].map(|text| text.parse().unwrap());
        assert_eq!(listed_in(&hosts[..], "index"), expected);
    }
}
