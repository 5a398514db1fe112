//! One source table, as the core follows it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::digests::Digests;
use super::entry::{Entry, Field};
use super::relation::Positions;
use super::requests::ChunkRead;
use super::saved::{SavedPhase, SavedTable, TableState};
use crate::codec::Malformed;
use crate::postgres::Snapshot;
use crate::postgres::catalog::bind;
use crate::postgres::copy::Layout;
use crate::rules::{Rules, TablePlan};

/// Postgres moves values out of line only in rows of about 2 kB or more. Guessing wrong either way
/// is safe: it costs some disk or a re-read.
const TOASTABLE_ROW_BYTES: usize = 1800;

pub struct Table {
    pub state: TableState,
    pub phase: Phase,
    /// The state or the phase differs from what the open frame has.
    pub dirty: bool,
    /// Bound to the layout's columns.
    pub plan: TablePlan,
    /// Of its qualified name, which it keeps for life.
    pub name_hash: u64,
    /// Some column is an enum, or an array of one.
    pub has_labels: bool,
    /// The reads of this epoch hold it weakly, and give up once it is gone.
    pub epoch: Arc<TableEpoch>,
    /// Asked for, and not yet applied.
    pub chunks_in_flight: Vec<ChunkRead>,
    pub is_rereading: bool,
    /// Of the latest Relation message, once a change has needed them.
    pub positions: Option<Positions>,
    /// From this size on, the index holds a row's values. We see only the layout's columns, so a
    /// re-read may show that it has to be less.
    pub toastable_row_bytes: usize,
    pub rows_estimated: u64,
    pub evaluation_error: Option<String>,
}

/// What a read needs to know of its table.
pub struct TableEpoch {
    pub number: u32,
    pub layout: Layout,
}

/// A copy goes down this list, by way of either the chunks or the whole table.
pub enum Phase {
    /// A copy is wanted, and waits for a catalog read.
    Due,
    /// The stream has yet to pass the marker at which the copy begins.
    Beginning,
    /// `pristine`, here and below: the index holds only what the stream wrote in this connection.
    Measuring {
        pristine: bool,
    },
    Chunks(Chunks),
    /// A table with no key, before we know which transactions its copy will see.
    AwaitingSnapshot {
        early: Vec<EarlyChange>,
        bytes: usize,
    },
    /// A table with no key, being copied under this snapshot.
    Whole(Snapshot),
    Sweeping,
    Live,
}

pub struct Chunks {
    pub end: u64,
    /// The tuple ranges still to copy, out of `0..end`.
    pub remaining: Vec<Range<u64>>,
    /// Those of them that no read covers.
    pub unread: VecDeque<Range<u64>>,
    /// The length of the next range, if wide rows have made it less than the most.
    pub span: u64,
    /// A read has been too wide.
    pub is_wide: bool,
    /// They stay empty in a first copy.
    pub digests: Digests,
    pub pristine: bool,
}

impl Chunks {
    pub fn new(end: u64, remaining: Vec<Range<u64>>, pristine: bool) -> Self {
        let unread = remaining.iter().cloned().collect();
        Self { end, unread, remaining, span: u64::MAX, is_wide: false, digests: Digests::default(), pristine }
    }
}

pub struct EarlyChange {
    pub xid: u32,
    pub copies: i64,
    pub fields: Vec<u8>,
}

impl Table {
    /// A fork may have a table that its rules do not read, until its first catalog read.
    pub fn new(SavedTable { state, phase }: SavedTable, rules: &Rules) -> Self {
        Self {
            plan: plan(&state.layout, rules),
            name_hash: xxhash_rust::xxh3::xxh3_64(state.layout.quoted_name().as_bytes()),
            has_labels: has_labels(&state.layout),
            epoch: Arc::new(TableEpoch { number: state.epoch, layout: state.layout.clone() }),
            phase: match phase {
                SavedPhase::Stale => Phase::Due,
                SavedPhase::Copying { remaining: None, .. } => Phase::Measuring { pristine: false },
                SavedPhase::Copying { end, remaining: Some(left) } => Phase::Chunks(Chunks::new(end, left, false)),
                SavedPhase::Live => Phase::Live,
            },
            state,
            dirty: false,
            chunks_in_flight: Vec::new(),
            is_rereading: false,
            positions: None,
            toastable_row_bytes: TOASTABLE_ROW_BYTES,
            rows_estimated: 0,
            evaluation_error: None,
        }
    }

    pub fn saved(&self) -> SavedTable {
        let phase = match &self.phase {
            Phase::Due | Phase::Beginning => SavedPhase::Stale,
            Phase::Measuring { .. } | Phase::AwaitingSnapshot { .. } | Phase::Whole(_) => {
                SavedPhase::Copying { end: 0, remaining: None }
            }
            Phase::Chunks(chunks) => SavedPhase::Copying { end: chunks.end, remaining: Some(chunks.remaining.clone()) },
            Phase::Sweeping => SavedPhase::Copying { end: 0, remaining: Some(Vec::new()) },
            Phase::Live => SavedPhase::Live,
        };
        SavedTable { state: self.state.clone(), phase }
    }

    pub fn oid(&self) -> u32 {
        self.state.layout.oid
    }

    pub fn has_key(&self) -> bool {
        !self.state.layout.key.is_empty()
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Live)
    }

    /// Whether what we hold of it follows the stream, commit by commit.
    pub fn is_true(&self) -> bool {
        self.is_live() || self.state.refreshing || self.state.inherited.is_some()
    }

    /// Its streamed changes are ignored, as the copy that is to come will see them.
    pub fn is_stale(&self) -> bool {
        matches!(self.phase, Phase::Due | Phase::Beginning) && !self.is_true()
    }

    pub fn is_copying(&self) -> bool {
        !matches!(self.phase, Phase::Due | Phase::Beginning | Phase::Live)
    }

    /// Whether the entry is known to be the row's version as of the stream's last change to it. A plain one
    /// that a copy found unchanged is not, but has no values or count to be trusted for.
    pub fn trusts(&self, entry: &Entry) -> bool {
        entry.epoch >= self.state.trusted_epoch
    }

    pub fn enter(&mut self, phase: Phase) {
        (self.phase, self.dirty) = (phase, true);
    }

    /// Voids every read in flight.
    pub fn new_epoch(&mut self, phase: Phase) {
        self.state.epoch += 1;
        self.begin_epoch(phase);
    }

    /// Stops trusting what we hold, until it has been copied again.
    pub fn distrust(&mut self, why: String) {
        self.state.distrust(why);
        self.begin_epoch(Phase::Due);
    }

    fn begin_epoch(&mut self, phase: Phase) {
        self.epoch = Arc::new(TableEpoch { number: self.state.epoch, layout: self.state.layout.clone() });
        (self.chunks_in_flight, self.is_rereading, self.positions) = (Vec::new(), false, None);
        self.enter(phase);
    }

    /// A column that stays keeps its place among the held values, and no place is used twice.
    pub fn set_layout(&mut self, layout: Layout, rules: &Rules) {
        let TableState { layout: old, places, places_used, .. } = &mut self.state;
        *places = Vec::from_iter(layout.columns.iter().map(|column| {
            let kept = old.columns.iter().position(|own| own.attnum == column.attnum).map(|at| places[at]);
            kept.unwrap_or_else(|| std::mem::replace(places_used, *places_used + 1))
        }));
        (self.plan, self.has_labels) = (plan(&layout, rules), has_labels(&layout));
        (self.state.layout, self.positions, self.dirty) = (layout, None, true);
    }

    /// Appends an entry's held values, given one field for each of the layout's columns.
    pub fn write_held<'a>(&self, fields: impl Iterator<Item = Field<'a>>, out: &mut Vec<u8>) {
        let used = self.state.places.iter().max().map_or(0, |last| last + 1);
        let mut placed = vec![Field::Missing; used];
        fields.zip(&self.state.places).for_each(|(field, &place)| placed[place] = field);
        placed.iter().for_each(|field| field.write(out));
    }

    /// Undoes [`Self::write_held`], also of an earlier layout.
    pub fn read_held<'a>(&self, held: &'a [u8]) -> Result<Vec<Field<'a>>, Malformed> {
        let placed = Field::read_all(held)?;
        Ok(self.state.places.iter().map(|&place| placed.get(place).copied().unwrap_or(Field::Missing)).collect())
    }

    pub fn count(&mut self, counter: impl FnOnce(&mut TableState) -> &mut u64, up: bool) {
        let counter = counter(&mut self.state);
        *counter = counter.saturating_add_signed(if up { 1 } else { -1 });
        self.dirty = true;
    }

    pub fn describe_key(&self, fields: &[Field]) -> String {
        let layout = &self.state.layout;
        let shown = if self.has_key() { layout.key.as_slice() } else { &[0] };
        let pairs = shown.iter().filter_map(|&at| Some((&layout.columns.get(at)?.name, fields.get(at)?)));
        let pairs = pairs.map(|(name, field)| format!("{name} = {:.80}", field.text().unwrap_or("NULL")));
        pairs.collect::<Vec<_>>().join(", ")
    }
}

fn plan(layout: &Layout, rules: &Rules) -> TablePlan {
    bind(rules, &layout.names, layout.columns.iter().map(|column| column.name.as_str())).unwrap_or_default()
}

fn has_labels(layout: &Layout) -> bool {
    layout.columns.iter().any(|column| column.kind.labels().is_some())
}
