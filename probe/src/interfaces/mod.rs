//! Keeps the capture programs on every interface as they come and go.
//! Attaching sleeps in the kernel for tens of milliseconds, so it has a thread of its own.

mod instances;
mod netlink;
mod request;
mod rules;
mod selection;
pub mod tc;

use std::{
    collections::BTreeMap,
    os::fd::AsFd,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
        mpsc::Sender,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use foldhash::HashMap;
use nix::poll::{PollFd, PollFlags, poll};
use pidcap_kafka::say;
use pidcap_schemas::Interface;

use crate::{
    clock::Clock,
    kernel::{InterfaceTable, Kernel, types},
    packets::Change,
    policy::Policy,
};
use netlink::Link;
use rules::{InterfaceRules, TUNNEL_INDEX, assign_rules};
use selection::list;
pub use selection::{Selection, default_names, print_list};
use tc::{Attachment, EGRESS, INGRESS};

/// How often to look whether another program has displaced ours.
const CHECK_PERIOD_MS: u16 = 1000;
/// Attaching to thousands of interfaces takes minutes. What is missed by a start that takes this long counts as lost.
const START_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Whether an interface has this name or alternative name.
pub fn is_existing_name(name: &str) -> bool {
    let has_name = |link: &Link| {
        [&link.name].into_iter().chain(&link.topology.alternative_names).any(|own| own == name.as_bytes())
    };
    netlink::links().is_ok_and(|links| links.iter().any(has_name))
}

struct Watched {
    link: Link,
    captured: bool,
    /// False while the kernel's table of interfaces is full.
    is_described: bool,
    attachments: [Option<Attachment>; 2],
    /// The device's counts up to which packets are captured or accounted for.
    accounted: [u64; 2],
    complained: bool,
}

struct Watch {
    selection: Selection,
    programs: tc::Programs,
    table: InterfaceTable,
    policies: [Policy; 2],
    /// For each policy, by interface index.
    rules: [HashMap<u32, InterfaceRules>; 2],
    watched: BTreeMap<u32, Watched>,
    changes: Sender<(u64, Change)>,
    clock: Clock,
    unwatched: Arc<AtomicU64>,
    start_time: Instant,
    has_reported_limit: bool,
    started: bool,
    stopped: bool,
}

impl Watch {
    fn describe_to_kernel(&self, watched: &Watched) -> Result<()> {
        let link = &watched.link;
        let interface = types::interface {
            has_peer: link.topology.has_peer.into(),
            captured: watched.captured.into(),
            loopback: link.is_loopback.into(),
            has_ethernet: link.has_ethernet.into(),
            repeats_members: link.repeats_members.into(),
            present: 1,
            ..self.get_kernel_rules(link.index)
        };
        self.table.set(link.index, interface)
    }

    fn get_kernel_rules(&self, index: u32) -> types::interface {
        let rules = self.rules.each_ref().map(|rules| rules.get(&index).copied().unwrap_or_default());
        types::interface { rules: rules.map(|it| it.own), upper_rules: rules.map(|it| it.upper), ..Default::default() }
    }

    /// Works out the rules for `links`, and tells the kernel of those that change for an interface that it knows.
    fn update_rules(&mut self, links: &[Link]) -> Result<()> {
        let rules = self.policies.each_ref().map(|policy| assign_rules(policy, links));
        let old_rules = std::mem::replace(&mut self.rules, rules);
        let has_tunnel = links.iter().any(|link| link.topology.is_tunnel);
        self.table.set(
            TUNNEL_INDEX,
            types::interface { present: has_tunnel.into(), ..self.get_kernel_rules(TUNNEL_INDEX) },
        )?;
        let has_changed =
            |index| self.rules.iter().zip(&old_rules).any(|(new, old)| new.get(&index) != old.get(&index));
        let changed_links =
            links.iter().filter(|link| has_changed(link.index)).filter_map(|link| self.watched.get(&link.index));
        changed_links.filter(|watched| watched.is_described).try_for_each(|watched| self.describe_to_kernel(watched))
    }

    /// Brings `watched` up to date. Returns its indexes, those that are captured first.
    fn update_links(&mut self) -> Result<Vec<u32>> {
        let links = netlink::links()?;
        let is_unchanged = |link: &Link| {
            self.watched
                .get(&link.index)
                .is_some_and(|known| known.link.name == link.name && known.link.topology == link.topology)
        };
        if links.len() != self.watched.len() || !links.iter().all(is_unchanged) {
            self.update_rules(&links)?;
        }
        let is_unlisted = |index: &u32| links.binary_search_by_key(index, |link| link.index).is_err();
        for index in self.watched.keys().copied().filter(is_unlisted).collect::<Vec<_>>() {
            if netlink::find_link(index)?.is_none() {
                if self.watched.remove(&index).is_some_and(|watched| watched.is_described) {
                    self.table.remove(index)?;
                }
                self.changes.send((self.clock.now_ns(), Change::Vanished(index)))?;
            }
        }
        let is_first_listing = self.watched.is_empty();
        for link in links {
            let known = self.watched.remove(&link.index);
            let is_news = known.as_ref().is_none_or(|known| known.link.name != link.name);
            let mut watched = known.unwrap_or_else(|| Watched {
                link: Link::default(),
                captured: false,
                is_described: false,
                attachments: [None, None],
                accounted: if is_first_listing { link.packets } else { [0; 2] },
                complained: false,
            });
            // As with tcpdump, an interface that is renamed is still captured.
            watched.captured |= self.selection.wants(&link);
            watched.link = link;
            if is_news {
                let Link { index, ref name, has_ethernet, .. } = watched.link;
                let interface = Interface { index, name: name.clone().into(), synthetic_ethernet: !has_ethernet };
                self.changes.send((self.clock.now_ns(), Change::Interface(interface)))?;
            }
            if is_news || !watched.is_described {
                watched.is_described = self.describe_to_kernel(&watched).is_ok();
            }
            self.watched.insert(watched.link.index, watched);
        }
        let mut indexes: Vec<u32> = self.watched.keys().copied().collect();
        indexes.sort_by_key(|index| !self.watched[index].captured);
        Ok(indexes)
    }

    /// Attaches if need be, and counts what crossed the interface unseen. Once stopped, it only counts.
    fn hook(&mut self, index: u32, direction: usize) -> Result<()> {
        let watched = self.watched.get_mut(&index).context("an interface is watched before it is hooked")?;
        let attachment = &mut watched.attachments[direction];
        if watched.is_described && attachment.is_some() && self.programs.is_in_place(index, direction) {
            watched.accounted[direction] = watched.accounted[direction].max(watched.link.packets[direction]);
            return Ok(());
        }
        *attachment = None;
        let has_capacity = watched.is_described && self.programs.has_spare_descriptor();
        let will_attach = has_capacity && !self.stopped;
        // The listing may be minutes old, but it serves if this request fails.
        if will_attach && let Ok(Some(link)) = netlink::find_link(index) {
            watched.link.packets[direction] = link.packets[direction];
        }
        let counts_loss = self.started || self.start_time.elapsed() > START_GRACE_PERIOD;
        if counts_loss && watched.captured && !(watched.link.is_loopback && direction == INGRESS) {
            let unseen = watched.link.packets[direction].saturating_sub(watched.accounted[direction]);
            self.unwatched.fetch_add(unseen, Ordering::Relaxed);
        }
        watched.accounted[direction] = watched.link.packets[direction];
        if !has_capacity && !std::mem::replace(&mut self.has_reported_limit, true) {
            let cause = if watched.is_described {
                "too few file descriptors: raise the hard limit (ulimit -Hn, LimitNOFILE) to 65536"
            } else {
                "the kernel's table of interfaces is full: remove some"
            };
            let name = watched.link.name.escape_ascii();
            say!(
                "pidcap-probe: cannot watch {name} and further interfaces ({cause}); their packets are counted as lost meanwhile"
            );
        }
        if !will_attach {
            return Ok(());
        }
        match self.programs.attach(index, direction) {
            Ok(attached) => *attachment = Some(attached),
            Err(_) if !watched.captured || watched.complained || matches!(netlink::find_link(index), Ok(None)) => {}
            Err(error) => {
                let error = error.context(format!("cannot capture on {}", watched.link.name.escape_ascii()));
                if !self.started {
                    return Err(error);
                }
                watched.complained = true;
                say!("pidcap-probe: {error:#}; its packets are counted as lost meanwhile");
            }
        }
        Ok(())
    }

    fn hook_both_directions(&mut self, index: u32) -> Result<()> {
        [EGRESS, INGRESS].into_iter().try_for_each(|direction| self.hook(index, direction))
    }

    fn announce_start(&mut self) {
        let is_live = |watched: &&Watched| watched.captured && watched.attachments.iter().all(Option::is_some);
        say!("capturing on {}", list(self.watched.values().filter(is_live).map(|watched| &watched.link)));
        self.started = true;
    }
}

struct SharedWatch {
    watch: Mutex<Watch>,
    /// Held while waiting for `watch`. Otherwise the thread, which locks that for one interface after another,
    /// could starve the main loop.
    turnstile: Mutex<()>,
}

impl SharedWatch {
    fn lock(&self) -> MutexGuard<'_, Watch> {
        let _turn = self.turnstile.lock().expect("the interface thread does not panic");
        self.watch.lock().expect("the interface thread does not panic")
    }

    /// Does nothing once stopped.
    fn refresh(&self) -> Result<()> {
        let lock_if_running = || Some(self.lock()).filter(|watch| !watch.stopped);
        let indexes = lock_if_running().map_or(Ok(Vec::new()), |mut watch| watch.update_links())?;
        indexes
            .into_iter()
            .try_for_each(|index| lock_if_running().map_or(Ok(()), |mut watch| watch.hook_both_directions(index)))
    }

    /// Only a failure at the start is final. What a later one misses is counted by the next refresh.
    fn refresh_until_stopped(&self, notices: &netlink::Notices) -> Result<()> {
        self.refresh()?;
        self.lock().announce_start();
        let mut is_failing = false;
        while !self.lock().stopped {
            let _interrupted = poll(&mut [PollFd::new(notices.0.as_fd(), PollFlags::POLLIN)], CHECK_PERIOD_MS);
            notices.discard();
            let result = self.refresh();
            if let (Err(error), false) = (&result, is_failing) {
                say!("pidcap-probe: {error:#}; retrying");
            }
            is_failing = result.is_err();
        }
        Ok(())
    }
}

pub struct Interfaces {
    watch: Arc<SharedWatch>,
    unwatched: Arc<AtomicU64>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Interfaces {
    pub fn new(kernel: &Kernel, selection: Selection, changes: Sender<(u64, Change)>) -> Result<Self> {
        let unwatched = Arc::<AtomicU64>::default();
        let watch = Watch {
            selection,
            programs: tc::Programs::new(kernel.capture_programs())?,
            table: kernel.interface_table()?,
            policies: Default::default(),
            rules: Default::default(),
            watched: BTreeMap::new(),
            changes,
            clock: kernel.clock,
            unwatched: unwatched.clone(),
            start_time: Instant::now(),
            has_reported_limit: false,
            started: false,
            stopped: false,
        };
        Ok(Self {
            watch: Arc::new(SharedWatch { watch: Mutex::new(watch), turnstile: Mutex::new(()) }),
            unwatched,
            thread: None,
        })
    }

    /// Starts capturing, and says so once every hook is live.
    pub fn start(&mut self) -> Result<()> {
        let notices = netlink::Notices::subscribe()?;
        let shared = self.watch.clone();
        shared.lock().start_time = Instant::now();
        let builder = thread::Builder::new().name("interfaces".into());
        self.thread = Some(builder.spawn(move || shared.refresh_until_stopped(&notices))?);
        Ok(())
    }

    /// Stops attaching, and makes `unwatched_packets` final.
    pub fn stop(&self) {
        let mut watch = self.watch.lock();
        if !std::mem::replace(&mut watch.stopped, true) {
            let indexes = watch.update_links();
            let result =
                indexes.and_then(|indexes| indexes.into_iter().try_for_each(|index| watch.hook_both_directions(index)));
            if let Err(error) = result {
                say!("pidcap-probe: {error:#}; the last second's unwatched packets are not counted");
            }
        }
    }

    /// Passes on the error that ended the thread, if one did.
    pub fn check(&mut self) -> Result<()> {
        match self.thread.take_if(|thread| thread.is_finished()) {
            Some(thread) => thread.join().expect("the interface thread does not panic"),
            None => Ok(()),
        }
    }

    pub fn set_policy(&self, slot: usize, policy: Policy) -> Result<()> {
        let mut watch = self.watch.lock();
        watch.policies[slot] = policy;
        let links: Vec<Link> = watch.watched.values().map(|watched| watched.link.clone()).collect();
        watch.update_rules(&links)
    }

    pub fn unwatched_packets(&self) -> u64 {
        self.unwatched.load(Ordering::Relaxed)
    }
}

impl Drop for Interfaces {
    fn drop(&mut self) {
        let mut watch = self.watch.lock();
        watch.stopped = true;
        watch.watched.clear();
    }
}
