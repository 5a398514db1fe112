//! Counts faults and situations, so that a simulation which stops reaching one fails.

use std::cell::RefCell;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    KeyMove,
    Truncate,
    Rewrite,
    ColumnAdded,
    ColumnAddedWithDefault,
    ColumnDropped,
    ColumnNameReused,
    ColumnWidened,
    LabelAdded,
    LabelRenamed,
    NewFile,
    HiddenWrites,
    SeveralStatements,
    SlotLost,

    /// A change waited for the catalog read that explains it.
    StreamAheadOfCatalog,
    CatalogAheadOfStream,
    /// A table got another layout, and was not read.
    Adopted,
    /// It has a change to the table that is being refreshed.
    CheckpointDuringRefresh,
    CrashDuringRefresh,
    /// A second copy left a row's entry as it was.
    RowUnchanged,
    /// Some lists of unchanged rows had been dropped, and others were still needed.
    CrashDuringSweep,

    Chunk,
    Reread,
    Renewal,
    SourceDisconnect,
    AgentCrash,
    FrameLost,
    AgentCompaction,
    AgentCheckpointCompared,

    SegmentShipped,
    /// The copy ended inside a segment, and got the rest of it.
    SegmentCut,
    /// A segment's bytes went on from where a broken link had left them.
    SegmentResumed,
    LinkBroken,
    ServerCompaction,
    ServerRestart,

    Refusal,
    BreakInMidBucket,
    /// A client tried a server that is behind the checkpoint which it was downloading.
    ResumeOnLaggingServer,
    DeadOpSkipped,
    /// A CLEAR reached a client that held ops of the bucket.
    Clear,
    BucketGranted,
    BucketRevoked,
    PartialCheckpoint,
    ChecksumFailure,
    ClientCheckpointCompared,
    IdleClientCompared,

    Fork,
    ForkOfFork,
    FullCopy,
    /// A version of format 1 got a successor.
    Upgrade,
    /// Before it had written what its parent gave.
    ForkKilled,
    ParentCrash,
    /// Before its first checkpoint.
    ForkCrash,
    /// A version that has been forked is gone, with its disk.
    ParentGone,
    Backfill,
    /// A fork added a definition without reading some table.
    TableKept,
    Rollback,
    SwitchOnOpenConnection,
    SwitchInMidDownload,
    CutOffAtSwitch,
    ResumeOnAnotherHistory,
    ResumeAfterSeveralDeploys,
    /// These three are of a bucket that another history sent.
    ResumeFinished,
    ResumeUnfinished,
    ResumeBeforeKnown,
    /// A bucket was emptied because the history could not continue it.
    Reset,
    /// A client crossed a deploy with rows that it was not sent again.
    RowsKept,
}

thread_local! {
    static COUNTS: RefCell<BTreeMap<Seen, u64>> = RefCell::default();
}

pub fn saw(kind: Seen) {
    saw_if(true, kind);
}

pub fn saw_if(occurred: bool, kind: Seen) {
    if occurred {
        COUNTS.with_borrow_mut(|counts| *counts.entry(kind).or_default() += 1);
    }
}

/// What this thread has seen since the last call.
pub fn take() -> BTreeMap<Seen, u64> {
    COUNTS.take()
}
