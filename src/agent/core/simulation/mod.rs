//! Drives the real core through seeded interleavings of chunks, changes, key moves, TOAST, schema
//! changes and crashes, and compares every checkpoint with a model of the source.
//!
//! `SEED=n` replays one run, and `SEEDS=n` tries that many.

mod agent;
mod deploy;
mod disk;
mod source;

use fastrand::Rng;

use self::agent::{Agent, rules};
use self::source::Source;
use super::entry::{Entry, Shelf};
use super::{Halt, Intent};
use crate::ids::Position;

fn for_each_seed(default_count: u64, mut run: impl FnMut(&mut Rng)) {
    struct NamesSeed(u64);
    impl Drop for NamesSeed {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay with SEED={}", self.0);
            }
        }
    }
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    for seed in number("SEED").map_or(0..number("SEEDS").unwrap_or(default_count), |seed| seed..seed + 1) {
        let _names_seed = NamesSeed(seed);
        run(&mut Rng::with_seed(seed));
    }
}

struct World {
    source: Source,
    agents: Vec<Agent>,
    now_ms: u64,
}

impl World {
    /// Heartbeats come this many steps apart.
    const BEAT: u64 = 150;
    const PATIENCE: u64 = 40_000;

    /// One step for each agent, with no new write and no fault.
    fn step(&mut self, random: &mut Rng) {
        self.now_ms += 1;
        if random.u8(..6) == 0 {
            self.source.reveal(random.usize(1..4));
        }
        for agent in &mut self.agents {
            if self.now_ms.is_multiple_of(Self::BEAT) {
                agent.beat();
            }
            agent.act(&mut self.source, self.now_ms, random);
        }
    }

    /// `calm` is roughly the number of steps between faults.
    fn disturb(&mut self, calm: u32, random: &mut Rng) {
        match random.u8(..30) {
            0..=2 => self.source.write(random),
            3 => self.source.skip(random.u64(1..4)),
            _ => {}
        }
        let victim = random.usize(..self.agents.len());
        match random.u32(..calm * 7) {
            0..=2 => self.agents[victim].crash(),
            3 | 4 => self.agents[victim].disconnect(random.u64(..20)),
            5 => self.source.rewrite(random),
            6 => self.agents[victim].lag = random.u32(..calm.min(400)),
            _ => {}
        }
    }

    fn settle(&mut self, what: &str, random: &mut Rng, mut done: impl FnMut(&Self) -> bool) {
        let deadline = self.now_ms + Self::PATIENCE;
        while !done(self) {
            assert!(self.now_ms < deadline, "never reached: {what}");
            self.step(random);
        }
    }
}

#[test]
fn every_checkpoint_is_the_source_at_one_commit() {
    let rules = rules("blue");
    let (mut compared, mut rereads) = (0, 0);
    for_each_seed(120, |random| {
        let source = Source::new(random);
        let agent = Agent::new("blue", rules.clone(), Intent::Supervised { target: true }, &source, random);
        let mut world = World { source, agents: vec![agent], now_ms: 0 };
        let calm = [40, 200, 1000][random.usize(..3)];
        for _ in 0..1500 {
            world.disturb(calm, random);
            world.step(random);
        }

        // A restart makes the next checkpoint wait for a catalog read.
        world.agents[0].crash();
        let end = Position(world.source.end.0);
        world.settle("an active version with every write", random, |world| {
            let durable = &world.agents[0].disk.durable;
            durable.checkpoint > Some(end) && durable.activation.is_some()
        });
        let agent = &world.agents[0];
        for (key, entry) in &agent.disk.durable.index {
            assert!(
                Shelf::Rows.moved(*key) == *key && !Entry::read(entry).unwrap().is_empty(),
                "a soft delete remains"
            );
        }
        compared += agent.checkpoints_compared;
        rereads += agent.rereads;
    });
    assert!(compared > 0 && rereads > 0, "{compared} checkpoints and {rereads} re-reads");
}

#[test]
fn a_restored_source_is_noticed_even_after_its_wal_has_passed_our_position() {
    use super::{Core, Event, Saved, Surroundings, saved::Transaction};
    use crate::ids::Lsn;
    use crate::postgres::WalEvent::{Begin, Commit, Keepalive};

    let random = &mut Rng::with_seed(1);
    let mut agent = Agent::new("blue", rules("blue"), Intent::Newest, &Source::new(random), random);
    let mut saved = Saved::new(Lsn(90), 0);
    saved.progress.last_transaction = Some(Transaction { commit_lsn: Lsn(70), xid: 7 });
    let mut diverges = |events: Vec<_>| {
        let surroundings = Surroundings { now_ms: 0, intent: Intent::Newest, catalog_is_recent: true };
        let mut core = Core::new(agent.settings.clone(), saved.clone(), Lsn(50), surroundings).unwrap();
        assert!(!core.may_confirm());
        let result = events.into_iter().try_for_each(|event| core.step(Event::Wal(event), &mut agent.disk));
        matches!(result, Err(Halt::Diverged))
    };
    let transaction = |lsn, xid| vec![Begin { commit_lsn: Lsn(lsn), xid }, Commit { end_lsn: Lsn(lsn + 2) }];

    assert!(!diverges([transaction(60, 6), transaction(70, 7), transaction(95, 8)].concat()));
    assert!(diverges(transaction(70, 8)));
    assert!(diverges(transaction(95, 8)));
    assert!(diverges(vec![Keepalive { wal_end: Lsn(95) }]));
    assert!(diverges([transaction(70, 7), transaction(80, 8)].concat()));
}
