//! What must stay bounded, and shapes of data at the extremes.

use super::reading::new_log;
use super::*;

fn segments(writer: &Writer) -> Vec<u64> {
    writer.log().manifest.lock().segments.clone()
}

#[test]
fn disk_is_bounded_under_endless_updates_beside_a_row_that_never_changes() {
    let (dir, mut writer, mut author) = new_log(Options::tiny());
    author.commit(&mut writer, "b", 0..50);
    let (mut rng, mut peaks, mut week_old) = (fastrand::Rng::with_seed(1), [0; 4], Device::default());
    week_old.sync(&writer.log().view().unwrap(), "b", &author.buckets["b"]);
    for round in 0..2000 {
        author.commit(&mut writer, "b", [rng.u32(1..50), rng.u32(1..5), rng.u32(1..5)]);
        if !writer.log().take_crowded_buckets().is_empty() {
            author.commit(&mut writer, "b", 0..50);
        }
        peaks[round / 500] = disk_bytes(dir.path()).max(peaks[round / 500]);
    }
    assert!(peaks[3] < peaks[0] * 3 / 2, "{peaks:?}");
    let view = writer.log().view().unwrap();
    author.check(&view);
    assert!(week_old.sync(&view, "b", &author.buckets["b"]) <= 51);
}

#[test]
fn a_bucket_whose_rows_were_written_again_is_not_crowded_by_the_ops_before_them() {
    let (_dir, mut writer, mut author) = new_log(Options::tiny());
    author.commit(&mut writer, "b", 0..200);
    let mut renewals = 0;
    for _ in 0..3000 {
        author.commit(&mut writer, "b", [7]);
        if !writer.log().take_crowded_buckets().is_empty() {
            // Each in a segment of its own, as the rows of a large bucket are.
            (0..10).for_each(|part| author.commit(&mut writer, "b", part * 20..part * 20 + 20));
            writer.log().take_crowded_buckets();
            renewals += 1;
        }
    }
    assert_eq!(renewals, 3000 / (4 * 200));
}

#[test]
fn a_row_that_many_buckets_get_is_held_once_in_a_frame_but_for_format_1() {
    for lineage in [Some(Lineage::default()), None] {
        let (dir, mut author, mut batch) = (tempfile::tempdir().unwrap(), Author::default(), Batch::default());
        let shares = lineage.is_some();
        let header = Header { additions: Additions { lineage, ..Additions::default() }, ..header(1) };
        let mut writer = Writer::create_with(dir.path(), header, Options::tiny()).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let rows = [(); 2].map(|()| Vec::from_iter((0..70_000).map(|_| random.u8(..))));
        for bucket in 0..20 {
            for (row, data) in (0..).zip(&rows) {
                author.write(&mut batch, &bucket.to_string(), row, Some(data));
            }
        }
        author.finish(&mut writer, &mut batch);
        assert_eq!(disk_bytes(dir.path()) < 3 * 70_000, shares);
        author.check(&writer.log().view().unwrap());
        drop(writer);
        let mut writer = Writer::open_with(dir.path(), Options::tiny()).unwrap();
        author.check(&writer.log().view().unwrap());
        writer.settle().unwrap();
        author.check(&writer.log().view().unwrap());
    }
}

#[test]
fn a_cursor_reads_no_row_that_is_longer_than_it_may() {
    let (_dir, mut writer, mut author) = new_log(Options { memtable_bytes: 1 << 20, ..Options::tiny() });
    let mut batch = Batch::default();
    author.write(&mut batch, "b", 1, Some(&[b'x'; 200_000]));
    author.finish(&mut writer, &mut batch);
    for _sealed in [false, true] {
        let mut cursor = writer.log().view().unwrap().cursor(BucketRef::data("b"), OpId(0)).unwrap();
        let Approach::TooLong(bytes @ 200_000..200_100) = cursor.approach(9, 1000).unwrap() else { panic!() };
        assert_eq!(cursor.approach(9, bytes).unwrap(), Approach::Ready);
        assert!(matches!(cursor.next().unwrap().unwrap().kind, OpKind::Put { data, .. } if data.len() == 200_000));
        writer.settle().unwrap();
    }
}

#[test]
fn views_past_one_more_copy_of_the_log_expire() {
    let (dir, mut writer, mut author) = new_log(Options::tiny());
    let mut views = Vec::new();
    for _ in 0..5 {
        author.commit(&mut writer, "b", 0..500);
        writer.settle().unwrap();
        views.push(writer.log().view().unwrap());
    }
    let copy: u64 = files(dir.path(), ".segment").iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(writer.log().pinned_bytes() > 3 * copy);
    assert_eq!(Vec::from_iter(views.iter().map(|view| view.is_expired())), [true, true, true, false, false]);
    views.retain(|view| !view.is_expired());
    // What is left is the log as it was before the last merge, when half of it was garbage.
    let pinned = writer.log().pinned_bytes();
    assert!((1..=copy * 22 / 10).contains(&pinned), "{pinned} beside {copy}");
    views.clear();
    assert_eq!(writer.log().pinned_bytes(), 0);
}

#[test]
fn a_cursor_passes_dead_ops_in_steps_and_keeps_their_sum() {
    let (_dir, mut writer, mut author) = new_log(Options { memtable_bytes: 1 << 20, ..Options::tiny() });
    author.commit(&mut writer, "b", 0..100);
    author.commit(&mut writer, "b", 0..100);
    let (view, bucket) = (writer.log().view().unwrap(), BucketRef::data("b"));
    let (mut cursor, mut sum) = (view.cursor(bucket, OpId(0)).unwrap(), 0u32);
    assert_eq!([(); 3].map(|()| cursor.approach(40, usize::MAX).unwrap() == Approach::Ready), [false, false, true]);
    while let Some(op) = cursor.next().unwrap() {
        sum = sum.wrapping_add(op.checksum);
    }
    assert_eq!(sum, view.summary(bucket).unwrap().checksum);
}

#[test]
fn heartbeats_cost_no_segment_and_no_growing_files() {
    let (dir, mut writer, mut author) = new_log(Options::tiny());
    author.commit(&mut writer, "b", 0..50);
    writer.settle().unwrap();
    let before = (segments(&writer), writer.log().state.lock().last_op_at);
    for _ in 0..500 {
        author.finish(&mut writer, &mut Batch::default());
        writer.settle().unwrap();
        assert!(files(dir.path(), "").len() <= 3);
    }
    assert_eq!((segments(&writer), writer.log().state.lock().last_op_at), before);
    author.check(&Log::open_read_only(dir.path()).unwrap().view().unwrap());
}

#[test]
fn a_quiet_log_compacts_itself_despite_heartbeats() {
    let options = Options { quiet_after: Duration::from_millis(50), faults: Faults::default(), ..Options::default() };
    let (dir, mut writer, mut author) = new_log(options);
    for _ in 0..5 {
        author.commit(&mut writer, "b", 0..2000);
    }
    let log = writer.log();
    eventually("only live rows are stored", || {
        author.finish(&mut writer, &mut Batch::default());
        let state = log.state.lock();
        let puts: u64 = state.sealed.list.iter().map(|segment| segment.meta.puts).sum();
        (puts, state.open_bytes, state.frozen.len(), files(dir.path(), ".frames").len()) == (2000, 0, 0, 1)
    });
    author.check(&log.view().unwrap());
}

#[test]
fn readers_and_a_copy_keep_up_with_the_background_threads() {
    let options = || Options { background: true, quiet_after: Duration::from_millis(5), ..Options::tiny() };
    let (_dir, mut writer, mut author) = new_log(options());
    let (log, copy) = (writer.log(), tempfile::tempdir().unwrap());
    let mut replica = Replica::create(copy.path(), header(1), options()).unwrap();
    let checkpoints = parking_lot::Mutex::new(BTreeMap::<Position, Author>::new());
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(2);
            for _ in 0..400 {
                let mut checkpoints = checkpoints.lock();
                author.commit(&mut writer, ["a", "b"][rng.usize(..2)], (0..8).map(|_| rng.u32(..30)));
                checkpoints.insert(author.position, author.clone());
                parking_lot::MutexGuard::unlock_fair(checkpoints);
            }
        });
        let mut shipper = Shipper::new(log.clone(), replica.resume()).unwrap();
        while !writing.is_finished() || replica.log().mark() != log.mark() {
            receive(&mut replica, &shipped(&mut shipper)).unwrap();
            for view in [log.view(), replica.log().view()].into_iter().flatten() {
                let expected = checkpoints.lock()[&view.position()].clone();
                expected.check(&view);
            }
        }
    });
    author.check(&replica.log().view().unwrap());
    assert_eq!((log.damage(), replica.log().damage()), (None, None));
}

#[test]
fn a_first_copy_is_not_merged_and_later_growth_is_rewritten_only_a_few_times() {
    let (_dir, mut writer, mut author) = new_log(Options::tiny());
    let mut batch = Batch::default();
    for row in 0..400 {
        author.write(&mut batch, "b", row, Some(&[b'x'; 100]));
        if row % 20 == 19 {
            writer.append(&mut batch, &[]).unwrap();
        }
    }
    assert!(segments(&writer).into_iter().eq(1..20));

    let (log, mut sizes) = (writer.log(), BTreeMap::new());
    for round in 10..310 {
        author.commit(&mut writer, "b", round * 40..round * 40 + 40);
        let sealed = log.state.lock().sealed.clone();
        assert!(sealed.list.len() <= 20, "{} segments", sealed.list.len());
        sizes.extend(sealed.list.iter().map(|segment| (segment.number, segment.bytes)));
    }
    let stored: u64 = log.state.lock().sealed.list.iter().map(|segment| segment.bytes).sum();
    assert!(sizes.values().sum::<u64>() < stored * 8);
}

#[test]
fn many_buckets_of_one_row() {
    let (_dir, mut writer, mut author) =
        new_log(Options { memtable_bytes: 1 << 20, block_bytes: 64 << 10, ..Options::tiny() });
    let mut batch = Batch::default();
    for bucket in (0..12_000).chain(0..3000) {
        author.write(&mut batch, &format!("bucket[{bucket}]"), 1, Some(br#"{"text":"a row of no great size"}"#));
        if batch.bytes() > 100_000 {
            author.finish(&mut writer, &mut batch);
        }
    }
    author.finish(&mut writer, &mut batch);
    writer.settle().unwrap();
    assert_eq!(segments(&writer).len(), 1);
    author.check(&writer.log().view().unwrap());
}

#[test]
fn a_client_near_the_end_of_a_large_bucket_reads_only_the_end() {
    let (dir, mut writer, mut author) =
        new_log(Options { memtable_bytes: 8 << 20, block_bytes: 4096, ..Options::tiny() });
    author.commit(&mut writer, "b", 0..20_000);
    let mut device = Device::default();
    device.sync(&writer.log().view().unwrap(), "b", &author.buckets["b"]);
    author.commit(&mut writer, "b", 20_000..20_010);
    writer.settle().unwrap();
    let segment = files(dir.path(), ".segment").remove(0);
    for eighth in 0..7 {
        flip_byte(&segment, 100 + segment.metadata().unwrap().len() * eighth / 8);
    }
    assert_eq!(device.sync(&writer.log().view().unwrap(), "b", &author.buckets["b"]), 10);
}

#[test]
fn a_compaction_counts_the_blocks_that_it_copies_unread() {
    let (_dir, mut writer, mut author) =
        new_log(Options { memtable_bytes: 8 << 20, block_bytes: 4096, ..Options::tiny() });
    author.commit(&mut writer, "b", 0..5000);
    let mut device = Device::default();
    // The first leaves stubs between untouched blocks, and the second a CLEAR before them.
    for rows in [2000..3000, 0..1000, 4000..5000] {
        device.sync(&writer.log().view().unwrap(), "b", &author.buckets["b"]);
        author.commit(&mut writer, "b", rows);
        writer.settle().unwrap();
        let sealed = writer.log().state.lock().sealed.clone();
        assert_eq!(Vec::from_iter(sealed.list.iter().map(|it| (it.meta.puts, it.meta.unapplied))), [(5000, 0)]);
        author.check(&writer.log().view().unwrap());
        assert_eq!(device.sync(&writer.log().view().unwrap(), "b", &author.buckets["b"]), 1000);
    }
}

#[test]
fn rows_larger_than_a_memtable() {
    let (dir, mut writer, mut author) =
        new_log(Options { faults: Faults::pretending_to_sync(), background: false, ..Options::default() });
    let large = b"fifteen bytes, ".repeat(1 << 20);
    for (bucket, data) in [("small", &b"{}"[..]), ("large", &large), ("large", &large[1..]), ("small", b"[]")] {
        let mut batch = Batch::default();
        author.write(&mut batch, bucket, 1, Some(data));
        author.finish(&mut writer, &mut batch);
    }
    author.check(&writer.log().view().unwrap());
    writer.settle().unwrap();
    let copy = tempfile::tempdir().unwrap();
    let mut replica = Replica::create(copy.path(), header(1), Options::tiny()).unwrap();
    receive(&mut replica, &shipped(&mut Shipper::new(writer.log(), Resume::default()).unwrap())).unwrap();
    author.check(&replica.log().view().unwrap());
    assert!(disk_bytes(dir.path()) < 1 << 20);
}
