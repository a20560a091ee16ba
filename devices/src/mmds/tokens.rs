//! Session tokens. Each is its expiry and a keyed hash of that, so any number take no memory.

use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use crate::random;

/// Hexadecimal digits of the expiry, in milliseconds since the key was made.
const EXPIRY_DIGITS: usize = 16;

pub(super) struct Key {
    secret: [u8; 32],
    made: Instant,
}

impl Key {
    pub fn random() -> Option<Self> {
        let mut secret = [0; 32];
        random::fill(&mut secret).ok()?;
        Some(Self { secret, made: Instant::now() })
    }

    pub fn issue(&self, lifetime: Duration) -> String {
        self.sign((self.made.elapsed() + lifetime).as_millis() as u64)
    }

    pub fn accepts(&self, token: &str) -> bool {
        let expiry = token.get(..EXPIRY_DIGITS).and_then(|hex| u64::from_str_radix(hex, 16).ok());
        // Hashes are compared, so that the time taken says nothing of the right token.
        expiry.is_some_and(|expiry| {
            self.made.elapsed() < Duration::from_millis(expiry)
                && Sha256::digest(self.sign(expiry)) == Sha256::digest(token)
        })
    }

    /// The message has one length only, so it cannot be extended.
    fn sign(&self, expiry: u64) -> String {
        let hash = Sha256::new_with_prefix(self.secret).chain_update(expiry.to_le_bytes());
        format!("{expiry:0EXPIRY_DIGITS$x}{:x}", hash.finalize())
    }
}
