//! What makes the archive evidence: a signed manifest for every file, in one chain for each host.

pub mod adopt;
pub mod audit;
pub mod chain;
pub mod chain_state;
pub mod counts;
pub mod heads;
mod key_recovery;
pub mod keys;
pub mod manifest;
pub mod signer;
pub mod verify;

#[cfg(test)]
pub mod recovery_tests;
#[cfg(test)]
pub mod tests;
