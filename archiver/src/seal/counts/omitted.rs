//! How many packets a probe excluded or cut, by cause.

use std::{collections::BTreeMap, ops::AddAssign};

use pidcap_schemas::{Omission, PacketCounts};
use serde::{Deserialize, Serialize};

/// Stored as an object with a key for each cause that has any packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, u64>", into = "BTreeMap<String, u64>")]
pub struct Omitted([u64; Omission::ALL.len()]);

impl Omitted {
    pub fn from_fn(get_count: impl FnMut(Omission) -> u64) -> Self {
        Self(Omission::ALL.map(get_count))
    }

    pub fn get(&self, cause: Omission) -> u64 {
        self.0[cause as usize]
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The causes whose count is not zero.
    pub fn iter(self) -> impl Iterator<Item = (Omission, u64)> {
        Omission::ALL.into_iter().zip(self.0).filter(|(_, packet_count)| *packet_count > 0)
    }

    pub fn filter_causes(self, is_kept: impl Fn(Omission) -> bool) -> Self {
        Self::from_fn(|cause| if is_kept(cause) { self.get(cause) } else { 0 })
    }

    pub fn combine_counts(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self::from_fn(|cause| combine(self.get(cause), other.get(cause)))
    }

    pub fn format_lines(self) -> impl Iterator<Item = String> {
        self.iter().map(|(cause, packet_count)| cause.describe_count(packet_count))
    }
}

impl AddAssign for Omitted {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine_counts(other, u64::saturating_add);
    }
}

impl From<PacketCounts> for Omitted {
    fn from(counts: PacketCounts) -> Self {
        Self::from_fn(|cause| counts.omitted(cause))
    }
}

impl From<BTreeMap<String, u64>> for Omitted {
    fn from(counts: BTreeMap<String, u64>) -> Self {
        Self::from_fn(|cause| counts.get(cause.name()).copied().unwrap_or_default())
    }
}

impl From<Omitted> for BTreeMap<String, u64> {
    fn from(omitted: Omitted) -> Self {
        omitted.iter().map(|(cause, packet_count)| (cause.name().to_owned(), packet_count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seal::counts::Counts;

    #[test]
    fn every_cause_keeps_its_count_through_json() {
        let mut totals = PacketCounts::default();
        for (cause, packet_count) in Omission::ALL.into_iter().zip(1..) {
            *totals.omitted_mut(cause) = packet_count;
        }
        let json = serde_json::to_string(&Omitted::from(totals)).unwrap();
        let restored: Omitted = serde_json::from_str(&json).unwrap();
        assert_eq!(Omission::ALL.map(|cause| restored.get(cause)), [1, 2, 3, 4, 5, 6, 7, 8]);
    }

    #[test]
    fn counts_without_omissions_are_stored_without_the_key() {
        assert!(serde_json::to_value(Counts::default()).unwrap().get("omitted").is_none());
    }
}
