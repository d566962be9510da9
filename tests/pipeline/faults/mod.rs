//! Seeded faults under continuous numbered traffic. `make test` runs each kind once, and `make soak` runs 200.

mod inject;
mod job_recovery;
mod judge;
mod world;

use std::collections::BTreeMap;

use fastrand::Rng;
use inject::Fault;
use judge::Totals;
use world::World;

fn round(name: &str, seed: u64, faults: &[Fault]) -> Totals {
    let mut world = World::start(name, seed);
    for &fault in faults {
        eprintln!("{name}: {fault:?}");
        world.inject(fault);
    }
    world.judge()
}

#[test]
fn after_every_kind_of_fault_each_packet_is_accounted_for_and_replay_matches() {
    let mut faults = Fault::KEEPING_THE_TOPICS.to_vec();
    Rng::with_seed(1).shuffle(&mut faults);
    let totals = round("faults", 1, &faults);
    for cause in ["spool_full", "probe_died", "malformed"] {
        assert!(totals.0[cause] > 0, "{totals:?}");
    }
}

#[test]
fn retention_that_overtakes_a_consumer_is_counted() {
    let totals = round("overtaken", 2, &[Fault::OvertakeEnricher, Fault::OvertakeArchiver, Fault::Kill(&["probe"])]);
    assert!(totals.0["expired"] > 0, "{totals:?}");
}

/// For `make soak`. In rounds, each on a back end of its own. Every third loses the head of its topics, and so cannot be replayed whole.
#[test]
fn soak() {
    let setting = |name: &str| std::env::var(name).unwrap().parse::<u64>().unwrap();
    let (mut injected, mut totals) = (BTreeMap::<_, usize>::new(), Totals::default());
    for seed in (setting("SEED")..).take(setting("FAULTS").div_ceil(20) as usize) {
        let overtakes = [Fault::OvertakeEnricher, Fault::OvertakeArchiver].into_iter().filter(|_| seed % 3 == 0);
        let (mut rng, mut faults) = (Rng::with_seed(seed), overtakes.collect::<Vec<_>>());
        faults.resize_with(20, || rng.choice(Fault::KEEPING_THE_TOPICS).unwrap());
        rng.shuffle(&mut faults);
        round(&format!("seed{seed}"), seed, &faults).0.into_iter().for_each(|(name, count)| totals.add(&name, count));
        faults.iter().for_each(|fault| *injected.entry(format!("{fault:?}")).or_default() += 1);
    }
    println!("{injected:#?}\n{totals:#?}");
}
