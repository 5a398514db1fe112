//! One agent's core alone, through many more interleavings than the whole path has time for.

use std::rc::Rc;

use fastrand::Rng;

use super::agent::Agent;
use super::config::{SyncConfig, rules};
use super::seeds::for_each_seed;
use super::seen::Seen::*;
use super::source::Source;
use super::table::KEYED;
use super::world::World;
use crate::agent::core::Intent;
use crate::agent::core::entry::{Entry, KeyKind};
use crate::ids::Position;

#[test]
fn every_checkpoint_is_the_source_at_one_commit() {
    let rules = rules("blue");
    for_each_seed(120, &[AgentCheckpointCompared, Reread], |random| {
        let calm = [40, 200, 1000][random.usize(..3)];
        run(rules.clone(), random, |world, random| world.disturb(calm, random));
    });
}

#[test]
fn a_migration_costs_only_what_it_changed() {
    let required = [
        ColumnAdded,
        ColumnAddedWithDefault,
        ColumnDropped,
        ColumnNameReused,
        ColumnWidened,
        LabelAdded,
        LabelRenamed,
        NewFile,
        HiddenWrites,
        Truncate,
        Rewrite,
        SeveralStatements,
        SlotLost,
        StreamAheadOfCatalog,
        CatalogAheadOfStream,
        Adopted,
        CheckpointDuringRefresh,
        CrashDuringRefresh,
        RowUnchanged,
        CrashDuringSweep,
        Reread,
    ];
    let rules = rules("blue");
    for_each_seed(80, &required, |random| {
        let (calm, period) = ([200, 1000][random.usize(..2)], [60, 200, 400][random.usize(..3)]);
        run(rules.clone(), random, |world, random| {
            world.disturb(calm, random);
            if random.u16(..period) == 0 {
                world.migrate(random);
            }
        });
    });
}

#[test]
fn a_refresh_reaches_rows_that_wait_for_a_reread() {
    let rules = rules("blue");
    for_each_seed(10, &[Reread], |random| {
        run(rules.clone(), random, |world, random| {
            if world.now_ms % 500 == 499 {
                world.source.transact(|transaction| (0..60).for_each(|_| transaction.change(KEYED, random)));
                world.source.transact(|transaction| transaction.add_column(KEYED, true, random));
                // The catalog shows the column before the stream brings the rows that lack it.
                world.agents[0].lag = 30;
                world.agents[0].beat();
            }
        });
    });
}

fn run(rules: Rc<SyncConfig>, random: &mut Rng, disturb: impl Fn(&mut World, &mut Rng)) {
    let source = Source::new(random);
    let agent = Agent::new("blue", rules, Intent::Supervised { target: true }, source.end, random);
    let agent = if random.u8(..4) == 0 { agent } else { agent.in_lineage(None) };
    let mut world = World { source, agents: vec![agent], now_ms: 0 };
    for _ in 0..1500 {
        disturb(&mut world, random);
        world.step(random);
    }

    // A restart makes the next checkpoint wait for a catalog read.
    world.agents[0].crash();
    let end = Position(world.source.end.0);
    world.settle("an active version with every write", random, |world| {
        let Agent { disk, audit, .. } = &world.agents[0];
        disk.durable.checkpoint.is_some_and(|at| at > end && audit.leeway[&at].is_none())
            && disk.durable.activation.is_some()
    });
    for (key, entry) in &*world.agents[0].disk.durable.index {
        assert!(KeyKind::Row.of(*key) == *key && !Entry::read(entry).unwrap().is_empty(), "a soft delete remains");
    }
}
