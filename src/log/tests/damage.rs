//! Torn writes, flipped bytes, missing files and a failing disk.

use std::fs;

use super::reading::new_log;
use super::*;

fn roomy() -> Options {
    Options { memtable_bytes: 1 << 20, frame_file_bytes: 1 << 14, ..Options::tiny() }
}

/// The length of a frame file without the zeros that were laid down ahead.
fn used_bytes(path: &Path) -> u64 {
    fs::read(path).unwrap().iter().rposition(|&byte| byte != 0).unwrap() as u64 + 1
}

fn assert_damaged<T>(outcome: Result<T, LogError>, context: impl std::fmt::Debug) {
    match outcome {
        Err(LogError::Damaged { .. }) => {}
        other => panic!("{context:?} gave {:?}", other.err()),
    }
}

#[test]
fn a_tail_torn_at_any_byte_is_cut_off() {
    let (dir, mut writer, mut author) = new_log(roomy());
    author.commit(&mut writer, "b", 0..3);
    let (synced, path) = (author.clone(), files(dir.path(), ".frames").remove(0));
    let start = used_bytes(&path);
    let mut batch = Batch::default();
    author.write(&mut batch, "b", 1, None);
    author.checkpoint(&mut batch);
    writer.append(&mut batch, b"private").unwrap();
    drop(writer);
    let (whole, end) = (fs::read(&path).unwrap(), used_bytes(&path));

    for cut in start + 1..end {
        fs::write(&path, &whole[..cut as usize]).unwrap();
        let mut writer = Writer::open_with(dir.path(), roomy()).unwrap();
        assert_eq!(writer.last_frame(), FrameSeq(1));
        let mut author = synced.clone();
        author.commit(&mut writer, "b", [2]);
        author.check(&Log::open_read_only(dir.path()).unwrap().view().unwrap());
    }
}

/// The ids of the ops that `slotcar tail` would show next.
fn inspect(inspector: &mut Inspector) -> Vec<u64> {
    let mut ids = Vec::new();
    let mut note = |record: Record| {
        ids.extend(if let Record::Op(_, op) = record { Some(op.id.0) } else { None });
        Ok::<_, LogError>(())
    };
    inspector.read_new(&mut note).unwrap();
    ids
}

#[test]
fn a_batch_that_is_sealed_at_once_survives_with_its_private_part_or_not_at_all() {
    let mut outcomes = std::collections::BTreeSet::new();
    for steps in 0..40 {
        let options = roomy();
        let (dir, mut writer, mut author) = new_log(options.clone());
        author.commit(&mut writer, "b", 0..2);
        let mut inspector = Inspector::open(dir.path(), Box::new(|_| true)).unwrap();
        assert_eq!(inspect(&mut inspector), [1, 2]);
        let (before, mut batch) = (author.clone(), Batch::default());
        author.write(&mut batch, "b", 1, None);
        author.write(&mut batch, "b", 2, Some(&[b'x'; 2000]));
        options.faults.fail_after(Some(steps));
        let is_written = writer.append_sealed(&mut batch, b"redo").is_ok();
        options.faults.fail_after(None);
        drop(writer);

        let shown = inspect(&mut inspector);
        let is_latest = Inspector::latest_private(dir.path(), |private| Ok(private == b"redo")).unwrap();
        let mut writer = Writer::open_with(dir.path(), options).unwrap();
        let is_kept = writer.last_frame() == FrameSeq(2);
        let mut replayed = Vec::new();
        let keep = |_, private: &[u8]| {
            replayed.extend_from_slice(private);
            Ok::<_, LogError>(())
        };
        writer.replay(FrameSeq(1), keep).unwrap();
        assert_eq!((replayed == b"redo", shown == [1025, 1026]), (is_kept, is_kept), "after {steps} steps");
        assert!(is_kept || (shown.is_empty() && is_latest != Some(true)), "after {steps} steps");
        outcomes.insert((is_written, is_kept));

        let mut author = if is_kept { author } else { before };
        author.commit(&mut writer, "b", [3]);
        author.check(&Log::open_read_only(dir.path()).unwrap().view().unwrap());
        assert_eq!(inspect(&mut inspector).len(), 1);
    }
    assert!(outcomes.into_iter().eq([(false, false), (false, true), (true, true)]));
}

#[test]
fn a_manifest_that_lacks_the_segment_of_a_stand_in_with_frames_behind_it_is_damage() {
    for crashes_before_the_next_file in [false, true] {
        let (dir, mut writer, mut author) = new_log(roomy());
        let (path, mut batch) = (dir.path().join("manifest"), Batch::default());
        let earlier = fs::read(&path).unwrap();
        author.write(&mut batch, "b", 1, Some(b"{}"));
        writer.append_sealed(&mut batch, b"redo").unwrap();
        if crashes_before_the_next_file {
            drop(writer);
            fs::remove_file(&files(dir.path(), ".frames")[1]).unwrap();
            writer = Writer::open_with(dir.path(), roomy()).unwrap();
        }
        author.checkpoint(&mut batch);
        writer.append(&mut batch, b"private").and_then(|_| writer.sync()).unwrap();
        drop(writer);
        fs::write(&path, earlier).unwrap();
        assert_damaged(Writer::open_with(dir.path(), roomy()), crashes_before_the_next_file);
    }
}

#[test]
fn a_flipped_byte_in_any_synced_frame_is_damage() {
    let (dir, mut writer, mut author) = new_log(roomy());
    author.commit(&mut writer, "b", 0..2);
    author.commit(&mut writer, "b", 1..3);
    drop(writer);
    let path = files(dir.path(), ".frames").remove(0);
    let last_stamp = memchr::memmem::rfind(&fs::read(&path).unwrap(), b"SYNC").unwrap() as u64;
    for offset in 0..last_stamp {
        flip_byte(&path, offset);
        assert_damaged(Writer::open_with(dir.path(), roomy()), offset);
        flip_byte(&path, offset);
    }
    flip_byte(&path, last_stamp);
    author.check(&Writer::open_with(dir.path(), roomy()).unwrap().log().view().unwrap());
}

#[test]
fn a_flipped_byte_anywhere_in_a_segment_or_the_manifest_is_found() {
    let (dir, mut writer, mut author) = new_log(Options { crowded_ops: 1000, ..roomy() });
    author.commit(&mut writer, "a", 0..12);
    author.commit(&mut writer, "b", 0..2);
    author.commit(&mut writer, "a", [5]);
    writer.settle().unwrap();
    drop(writer);
    let read_all = |log: &Log| {
        let view = log.view().unwrap();
        for bucket in ["a", "b"].map(BucketRef::data) {
            let mut cursor = view.cursor(bucket, OpId(0))?;
            while cursor.next()?.is_some() {}
        }
        Ok(())
    };
    for path in [files(dir.path(), ".segment").remove(0), dir.path().join("manifest")] {
        for offset in 0..path.metadata().unwrap().len() {
            flip_byte(&path, offset);
            let outcome = Log::open_read_only(dir.path())
                .and_then(|log| read_all(&log).inspect_err(|_| assert!(log.damage().unwrap().contains(".segment"))));
            assert_damaged(outcome, (&path, offset));
            flip_byte(&path, offset);
        }
    }
}

#[test]
fn a_damaged_segment_is_neither_merged_nor_sent() {
    let (dir, mut writer, mut author) = new_log(roomy());
    author.commit(&mut writer, "a", 0..12);
    writer.settle().unwrap();
    flip_byte(&files(dir.path(), ".segment")[0], 40);
    assert_damaged(Shipper::new(writer.log(), Resume::default()).unwrap().send_new(&mut |_| Ok(())), "sending");
    assert!(writer.log().damage().is_some());
    author.commit(&mut writer, "a", 0..12);
    assert_damaged(writer.settle(), "merging");
}

#[test]
fn a_missing_file_is_damage() {
    let (dir, mut writer, mut author) = new_log(Options { frame_file_bytes: 512, ..roomy() });
    author.commit(&mut writer, "a", 0..12);
    writer.settle().unwrap();
    (0..4).for_each(|_| author.commit(&mut writer, "a", 20..32));
    writer.settle().unwrap();
    (0..3).for_each(|_| author.commit(&mut writer, "a", 40..52));
    drop(writer);
    let frames = files(dir.path(), ".frames");
    let needed =
        [files(dir.path(), ".segment"), files(dir.path(), "manifest"), frames[frames.len() - 3..][..2].to_vec()];
    for path in needed.concat() {
        let content = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert_damaged(Writer::open_with(dir.path(), roomy()), &path);
        fs::write(&path, content).unwrap();
    }
    let writer = Writer::open_with(dir.path(), roomy()).unwrap();
    author.check(&writer.log().view().unwrap());
    for after in [FrameSeq(0), FrameSeq(writer.last_frame().0 + 1)] {
        assert_damaged(writer.replay(after, |_, _| Ok(())), after);
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let (dir, mut writer, mut author) = new_log(roomy());
    author.commit(&mut writer, "a", 0..3);
    writer.settle().unwrap();
    drop(writer);
    for (suffix, magic) in [("manifest", b"slotcarM"), (".segment", b"slotcarS"), (".frames", b"slotcarF")] {
        let path = files(dir.path(), suffix).remove(0);
        let content = fs::read(&path).unwrap();
        fs::write(&path, disk::preamble(magic, 7)).unwrap();
        let error = Writer::open_with(dir.path(), roomy()).err().unwrap();
        assert!(matches!(error, LogError::NewerFormat { found: 7, .. }), "{error}");
        assert!(error.to_string().contains(&format!("{suffix} has format version 7")), "{error}");
        fs::write(&path, content).unwrap();
    }
}

#[test]
fn a_failed_write_or_fsync_shows_nothing_and_poisons_the_writer() {
    for (fault, message) in [("write", "free some space"), ("sync", "cannot fsync")] {
        let control = tempfile::NamedTempFile::new().unwrap();
        let options = Options { faults: Faults::controlled_by(control.path().to_owned()), ..roomy() };
        let (dir, mut writer, mut author) = new_log(options.clone());
        author.commit(&mut writer, "b", 0..3);

        fs::write(control.path(), fault).unwrap();
        let (mut batch, mut ahead) = (Batch::default(), author.clone());
        ahead.write(&mut batch, "b", 1, None);
        ahead.checkpoint(&mut batch);
        let error = writer.append(&mut batch, &[]).and_then(|_| writer.sync()).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
        fs::write(control.path(), "").unwrap();
        assert!(writer.sync().is_err() && writer.append(&mut batch, &[]).is_err());
        author.check(&writer.log().view().unwrap());

        drop(writer);
        let view = Writer::open_with(dir.path(), options).unwrap().log().view().unwrap();
        if fault == "write" { &author } else { &ahead }.check(&view);
    }
}

#[test]
fn the_sealer_carries_on_once_the_disk_has_room() {
    let control = tempfile::NamedTempFile::new().unwrap();
    let faults = Faults::controlled_by(control.path().to_owned());
    let options = Options { faults, background: true, quiet_after: Duration::from_secs(3600), ..roomy() };
    let (dir, mut writer, mut author) = new_log(options);
    author.commit(&mut writer, "b", 0..3);
    fs::write(control.path(), "write").unwrap();
    let log = writer.log();
    log.state.lock().freeze();
    log.work.notify_all();
    eventually("sealing fails", || log.state.lock().seal_failure.is_some());
    author.check(&log.view().unwrap());
    fs::write(control.path(), "").unwrap();
    eventually("the memtable is sealed", || log.state.lock().frozen.is_empty());
    assert_eq!(files(dir.path(), ".segment").len(), 1);
    author.check(&log.view().unwrap());
}
