use std::collections::BTreeMap;

use super::*;

#[test]
fn reads_and_scans_agree_with_a_map_across_runs_and_reopening() {
    let dir = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let mut index = RowIndex::open(dir.path(), FrameSeq(0)).unwrap();
    let (mut model, mut value) = (BTreeMap::new(), Vec::new());
    let mut layer: Option<NewLayer> = None;
    for frame in 1..=9 {
        for _ in 0..60 {
            let key = RowKey(random.u128(..100));
            let new = random.bool().then(|| vec![frame as u8; random.usize(..5)]);
            index.set(key, new.as_deref());
            match new {
                Some(new) => model.insert(key, new),
                None => model.remove(&key),
            };
        }
        let redo = index.take_redo().to_vec();
        if let Some(layer) = layer.take() {
            layer.ingest(FrameSeq(frame - 1), || Some(())).unwrap();
            index.layer_ingested();
        }
        if frame % 3 == 0 {
            drop(index);
            index = RowIndex::open(dir.path(), FrameSeq(frame - 1)).unwrap();
            index.replay(&redo).unwrap();
        }
        layer = Some(index.freeze());

        let (mut scan, mut scanned) = (index.scan(RowKey(10)..RowKey(90)), BTreeMap::new());
        while let Some(key) = index.next(&mut scan, &mut value).unwrap() {
            assert!(scanned.insert(key, value.clone()).is_none());
        }
        assert!(scanned.iter().eq(model.range(RowKey(10)..RowKey(90))));
        for key in (0..100).map(RowKey) {
            assert_eq!(index.get(key, &mut value).unwrap().then_some(&value), model.get(&key));
        }
    }
}

#[test]
fn an_index_behind_the_recovery_point_is_damaged() {
    let dir = tempfile::tempdir().unwrap();
    assert!(RowIndex::open(dir.path(), FrameSeq(7)).is_err_and(|error| error.is_damage()));
}

/// Layer `frame` sets keys 0 to 99 to `frame`, and removes the key `frame`.
fn add_runs(index: &mut RowIndex, frames: std::ops::RangeInclusive<u8>) -> Result<(), StateError> {
    for frame in frames {
        (0..100).for_each(|key| index.set(RowKey(key), Some(&[frame; 100])));
        index.set(RowKey(frame.into()), None);
        index.take_redo();
        index.freeze().ingest(FrameSeq(frame.into()), || Some(()))?;
        index.layer_ingested();
    }
    Ok(())
}

fn rest_of(index: &RowIndex, scan: &mut Scan) -> Vec<(u128, u8)> {
    let mut value = Vec::new();
    std::iter::from_fn(|| index.next(scan, &mut value).unwrap().map(|key| (key.0, value[0]))).collect()
}

fn after_run(frame: u8) -> Vec<(u128, u8)> {
    (0..100).filter(|key| *key != u128::from(frame)).map(|key| (key, frame)).collect()
}

fn table_files(index: &RowIndex) -> Vec<std::path::PathBuf> {
    std::fs::read_dir(index.layers.rows.path().join("tables")).unwrap().map(|file| file.unwrap().path()).collect()
}

const ALL: Range<RowKey> = RowKey(0)..RowKey(100);

#[test]
fn lookups_cause_a_merge_that_frees_the_old_runs_and_spares_an_open_scan() {
    let dir = tempfile::tempdir().unwrap();
    let mut index = RowIndex::open(dir.path(), FrameSeq(0)).unwrap();
    add_runs(&mut index, 1..=20).unwrap();
    assert_eq!(table_files(&index).len(), 20);

    let (mut scan, mut value) = (index.scan(ALL), Vec::new());
    while index.layers.rows.l0_table_count() > 0 {
        assert!(index.get(RowKey(7), &mut value).unwrap() && value[0] == 20);
    }
    assert_eq!(rest_of(&index, &mut scan), after_run(20));
    drop(scan);
    add_runs(&mut index, 21..=21).unwrap();
    while table_files(&index).len() > 2 {
        std::thread::yield_now();
    }
    drop(index);
    let index = RowIndex::open(dir.path(), FrameSeq(21)).unwrap();
    assert_eq!(rest_of(&index, &mut index.scan(ALL)), after_run(21));
}

#[test]
fn runs_are_merged_without_lookups_before_there_are_too_many_to_store() {
    let dir = tempfile::tempdir().unwrap();
    let mut index = RowIndex::open(dir.path(), FrameSeq(0)).unwrap();
    add_runs(&mut index, 1..=255).unwrap();
    assert!(index.layers.rows.l0_table_count() <= 200);
    drop(index);
    let index = RowIndex::open(dir.path(), FrameSeq(255)).unwrap();
    assert_eq!(rest_of(&index, &mut index.scan(ALL)), after_run(255));
}

#[test]
fn damage_that_only_a_merge_meets_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    let mut index = RowIndex::open(dir.path(), FrameSeq(0)).unwrap();
    add_runs(&mut index, 1..=1).unwrap();
    let oldest = table_files(&index).remove(0);
    add_runs(&mut index, 2..=20).unwrap();
    let mut bytes = std::fs::read(&oldest).unwrap();
    bytes[5000] ^= 1;
    std::fs::write(&oldest, bytes).unwrap();
    while !index.merger.has_ended() {
        assert!(index.get(RowKey(7), &mut Vec::new()).unwrap());
    }
    assert!(add_runs(&mut index, 21..=21).is_err_and(|error| error.is_damage()));
}

#[test]
fn a_layer_whose_frames_are_never_written_leaves_no_trace() {
    let dir = tempfile::tempdir().unwrap();
    let mut index = RowIndex::open(dir.path(), FrameSeq(0)).unwrap();
    add_runs(&mut index, 1..=1).unwrap();
    (0..100).for_each(|key| index.set(RowKey(key), Some(&[2; 1000])));
    index.take_redo();
    assert_eq!(index.freeze().ingest(FrameSeq(2), || None::<()>).unwrap(), None);
    drop(index);
    assert!(RowIndex::open(dir.path(), FrameSeq(2)).is_err_and(|error| error.is_damage()));
    let index = RowIndex::open(dir.path(), FrameSeq(1)).unwrap();
    assert_eq!((rest_of(&index, &mut index.scan(ALL)), table_files(&index).len()), (after_run(1), 1));
}

#[test]
fn an_index_without_its_journal_is_damaged() {
    let dir = tempfile::tempdir().unwrap();
    add_runs(&mut RowIndex::open(dir.path(), FrameSeq(0)).unwrap(), 1..=2).unwrap();
    std::fs::remove_file(dir.path().join("0.jnl")).unwrap();
    assert!(RowIndex::open(dir.path(), FrameSeq(2)).is_err_and(|error| error.is_damage()));
}

/// As when the process is killed while it deletes the index.
#[test]
fn an_index_that_lacks_any_of_its_files_is_whole_or_damaged() {
    let whole = tempfile::tempdir().unwrap();
    add_runs(&mut RowIndex::open(whole.path(), FrameSeq(0)).unwrap(), 1..=2).unwrap();
    for (lacking, dir) in crate::state::remnants(whole.path()) {
        match RowIndex::open(dir.path(), FrameSeq(2)) {
            Ok(index) => assert_eq!(rest_of(&index, &mut index.scan(ALL)), after_run(2), "without {lacking:?}"),
            Err(error) => assert!(error.is_damage(), "without {lacking:?}: {error}"),
        }
    }
}

#[test]
fn lookups_give_the_same_with_any_number_of_layers_filtered() {
    let dir = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(5);
    let keys: Vec<_> = (0..300).map(|_| RowKey(random.u128(..u128::MAX))).collect();
    let mut index = RowIndex::open(dir.path(), FrameSeq(0)).unwrap();
    let mut model = BTreeMap::new();
    let check = |layers: &Layers, model: &BTreeMap<RowKey, Option<[u8; 1]>>| {
        for key in &keys {
            let expected = model.get(key).and_then(Option::as_ref).map(|value| &value[..]);
            assert_eq!(layers.get(*key).unwrap().as_deref(), expected);
        }
    };
    for round in 0..3 {
        for frame in round * 5 + 1..=round * 5 + 5 {
            for key in random.choose_multiple(&keys, 50) {
                let value = random.bool().then_some([frame]);
                index.set(*key, value.as_ref().map(|value| &value[..]));
                model.insert(*key, value);
            }
            index.take_redo();
            index.freeze().ingest(FrameSeq(frame.into()), || Some(())).unwrap();
            index.layer_ingested();
        }
        check(&index.layers, &model);
        assert!(!index.layers.add_filter().unwrap(), "a layer gets its filter as it is written");
        index.layers.forget_filters();
        let mut filters = 0;
        while index.layers.add_filter().unwrap() {
            filters += 1;
            check(&index.layers, &model);
        }
        // fjall may have moved the very first layer to its last level.
        assert!((4..=5).contains(&filters), "{filters} filters");
        index.layers.rows.major_compact().unwrap();
        check(&index.layers, &model);
    }
}
