//! The causes for which a probe deliberately keeps less than a whole packet, other than its filter and `--max-rate`.

use crate::PacketCounts;

/// An excluded packet is not published at all. A cut packet is published without some or all of its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    ExcludedProbe,
    ExcludedStack,
    ExcludedUndecided,
    CutBroker,
    CutFeedback,
    CutUndecided,
    CutPolicy,
    CutSnaplen,
}

impl Omission {
    /// In the order of their discriminants.
    pub const ALL: [Self; 8] = [
        Self::ExcludedProbe,
        Self::ExcludedStack,
        Self::ExcludedUndecided,
        Self::CutBroker,
        Self::CutFeedback,
        Self::CutUndecided,
        Self::CutPolicy,
        Self::CutSnaplen,
    ];

    /// Its key in manifests and JSON, and its label in metrics. It is also its field's name in `PacketCounts`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ExcludedProbe => "excluded_probe",
            Self::ExcludedStack => "excluded_stack",
            Self::ExcludedUndecided => "excluded_undecided",
            Self::CutBroker => "cut_broker",
            Self::CutFeedback => "cut_feedback",
            Self::CutUndecided => "cut_undecided",
            Self::CutPolicy => "cut_policy",
            Self::CutSnaplen => "cut_snaplen",
        }
    }

    /// The line that reports `packet_count` packets with this cause.
    pub fn describe_count(self, packet_count: u64) -> String {
        let description = match self {
            Self::ExcludedProbe => "excluded: the probe's own Kafka traffic",
            Self::ExcludedStack => "excluded: the stack's own traffic",
            Self::ExcludedUndecided => "excluded: a policy rule may apply",
            Self::CutBroker => "cut to their headers: other traffic with the brokers",
            Self::CutFeedback => "cut to their headers: feedback of the probe's records",
            Self::CutUndecided => "cut to their headers: a policy rule may apply",
            Self::CutPolicy => "cut to their headers: policy",
            Self::CutSnaplen => "cut to the snaplen",
        };
        format!("{packet_count} packets {description}")
    }
}

impl PacketCounts {
    pub fn omitted_mut(&mut self, cause: Omission) -> &mut u64 {
        match cause {
            Omission::ExcludedProbe => &mut self.excluded_probe,
            Omission::ExcludedStack => &mut self.excluded_stack,
            Omission::ExcludedUndecided => &mut self.excluded_undecided,
            Omission::CutBroker => &mut self.cut_broker,
            Omission::CutFeedback => &mut self.cut_feedback,
            Omission::CutUndecided => &mut self.cut_undecided,
            Omission::CutPolicy => &mut self.cut_policy,
            Omission::CutSnaplen => &mut self.cut_snaplen,
        }
    }

    pub fn omitted(mut self, cause: Omission) -> u64 {
        *self.omitted_mut(cause)
    }
}
