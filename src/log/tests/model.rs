//! An agent's log, a server's copy and some clients, under random writes, compaction and crashes.
//! Set `SEEDS` to run more than CI does.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::*;

type Commits = Arc<Mutex<Vec<Commit>>>;

struct World {
    rng: Rng,
    dir: TempDir,
    options: Options,
    copy_options: Options,
    writer: Option<Writer>,
    replica: Option<Replica>,
    shipper: Option<Shipper>,
    author: Author,
    /// The author after each frame that a crash may still lose, and after the last that it cannot.
    frames: BTreeMap<FrameSeq, Author>,
    synced: FrameSeq,
    released: FrameSeq,
    checkpoints: BTreeMap<Position, Author>,
    /// Commits of the agent's log and of the copy, with the position of the last that was checked.
    heard: [(Commits, Option<Position>); 2],
    listening: [Option<ListenGuard>; 2],
    clients: Vec<Client>,
    bucket_count: u32,
    row_count: u32,
    /// How many more frames go by without a checkpoint.
    long_transaction: u32,
}

struct Client {
    bucket: String,
    device: Device,
    /// The latest checkpoint that it has been sent.
    seen: Position,
    download: Option<(Arc<View>, Cursor)>,
}

const AGENT: usize = 0;
const COPY: usize = 1;

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut options = || Options {
            memtable_bytes: 1 << rng.u32(9..14),
            frame_file_bytes: 1 << rng.u32(9..14),
            block_bytes: 1 << rng.u32(6..12),
            max_segments: rng.usize(1..8),
            ..Options::tiny()
        };
        let (options, copy_options, dir) = (options(), options(), tempfile::tempdir().unwrap());
        let mut world = Self {
            writer: Some(Writer::create_with(&dir.path().join("agent"), header(1), options.clone()).unwrap()),
            replica: Some(Replica::create(&dir.path().join("copy"), header(1), copy_options.clone()).unwrap()),
            shipper: None,
            author: Author::default(),
            frames: BTreeMap::from([Default::default()]),
            synced: FrameSeq(0),
            released: FrameSeq(0),
            checkpoints: BTreeMap::new(),
            heard: Default::default(),
            listening: [None, None],
            clients: Vec::new(),
            bucket_count: rng.u32(1..8),
            row_count: rng.u32(1..30),
            long_transaction: 0,
            rng,
            dir,
            options,
            copy_options,
        };
        world.listen(AGENT);
        world.listen(COPY);
        world
    }

    fn writer(&mut self) -> &mut Writer {
        self.writer.as_mut().unwrap()
    }

    fn log(&self, side: usize) -> Arc<Log> {
        if side == AGENT { self.writer.as_ref().unwrap().log() } else { self.replica.as_ref().unwrap().log().clone() }
    }

    fn listen(&mut self, side: usize) {
        let (log, commits) = (self.log(side), Arc::<Mutex<Vec<Commit>>>::default());
        self.heard[side] = (commits.clone(), log.mark().checkpoint);
        self.listening[side] = Some(log.listen(Box::new(move |commit| commits.lock().push(commit.clone()))));
    }

    fn bucket(&mut self) -> String {
        // Low numbers are hot, and high ones nearly cold.
        format!("b{}", self.rng.u32(..self.bucket_count).min(self.rng.u32(..self.bucket_count)))
    }

    fn step(&mut self) {
        let failing = self.rng.u32(..12) == 0;
        let steps = failing.then(|| self.rng.u64(..24));
        self.options.faults.fail_after(steps);
        let outcome = match self.rng.u32(..100) {
            0..45 => self.append(),
            45..65 => self.writer().sync().map(|()| self.synced = self.writer().last_frame()),
            65..70 => self.writer().settle(),
            70..75 => {
                let through = FrameSeq(self.rng.u64(self.released.0..=self.synced.0));
                self.released = through;
                self.writer().release(through);
                Ok(())
            }
            75..77 => Err(LogError::damaged(Path::new(""), "a power cut")),
            77..80 => self.rewrite_crowded(),
            _ => Ok(()),
        };
        self.options.faults.fail_after(None);
        self.check_commits(AGENT);
        if let Err(error) = outcome {
            assert!(failing || error.to_string().contains("a power cut"), "{error}");
            self.crash();
        }
        // The copy is sometimes away for long enough to need segments.
        if self.rng.u32(..if (self.author.position.0 / 16).is_multiple_of(2) { 3 } else { 25 }) == 0 {
            self.ship();
        }
        for _ in 0..3 {
            self.step_client();
        }
    }

    fn append(&mut self) -> Result<(), LogError> {
        let mut batch = Batch::default();
        self.long_transaction = if self.rng.u32(..100) == 0 { 40 } else { self.long_transaction.saturating_sub(1) };
        for _ in 0..self.rng.u32(1..4) {
            let removes = [0, 1, 3][self.rng.usize(..3)];
            for _ in 0..self.rng.u32(..8) {
                let (bucket, row) = (self.bucket(), self.rng.u32(..self.row_count).min(self.rng.u32(..self.row_count)));
                let data = vec![self.rng.u8(..); if self.rng.u32(..50) == 0 { 900 } else { self.rng.usize(..40) }];
                self.author.write(&mut batch, &bucket, row, (self.rng.u32(..4) >= removes).then_some(&data));
            }
            if self.long_transaction == 0 && self.rng.u32(..3) == 0 {
                let position = self.author.checkpoint(&mut batch);
                self.checkpoints.insert(position, self.author.clone());
            }
        }
        self.append_batch(&mut batch)
    }

    fn append_batch(&mut self, batch: &mut Batch) -> Result<(), LogError> {
        let frame = FrameSeq(self.writer().last_frame().0 + 1);
        self.frames.insert(frame, self.author.clone());
        let append = if batch.can_seal() && self.rng.u32(..6) == 0 { Writer::append_sealed } else { Writer::append };
        assert_eq!(append(self.writer(), batch, &frame.0.to_le_bytes())?, frame);
        Ok(())
    }

    fn rewrite_crowded(&mut self) -> Result<(), LogError> {
        let mut batch = Batch::default();
        for (_, bucket) in self.log(AGENT).take_crowded_buckets() {
            for (row, (_, data)) in self.author.buckets[&bucket].live.clone() {
                self.author.write(&mut batch, &bucket, row, Some(&data));
            }
        }
        self.append_batch(&mut batch)
    }

    fn crash(&mut self) {
        let shown = self.log(AGENT).mark();
        self.writer.take().unwrap().lose_power(&mut self.rng);
        self.shipper = None;
        let dir = self.dir.path().join("agent");
        // Recovery can be cut short too.
        self.options.faults.fail_after(Some(self.rng.u64(..10)));
        drop(Writer::open_with(&dir, self.options.clone()));
        self.options.faults.fail_after(None);
        let writer = Writer::open_with(&dir, self.options.clone()).unwrap();

        let last = writer.last_frame();
        assert!(last >= self.synced && writer.log().mark().covers(&shown), "a synced frame was lost");
        let mut replayed = self.released;
        let each = |frame: FrameSeq, private: &[u8]| {
            assert_eq!((frame.0, private), (replayed.0 + 1, &frame.0.to_le_bytes()[..]));
            replayed = frame;
            Ok::<_, LogError>(())
        };
        writer.replay(self.released, each).unwrap();
        assert_eq!(replayed, last);
        self.author = self.frames[&last].clone();
        (self.frames, self.synced) = (BTreeMap::from([(last, self.author.clone())]), last);
        self.writer = Some(writer);
        self.listen(AGENT);
    }

    fn ship(&mut self) {
        let (log, mut replica) = (self.log(AGENT), self.replica.take().unwrap());
        let shipper = self.shipper.get_or_insert_with(|| Shipper::new(log.clone(), replica.resume()).unwrap());
        let mut stream = shipped(shipper);
        let whole = self.rng.u32(..3) > 0;
        if !whole {
            stream.truncate(self.rng.usize(..stream.len()));
            self.shipper = None;
        }
        let failing = self.rng.u32(..6) == 0;
        self.copy_options.faults.fail_after(failing.then(|| self.rng.u64(..30)));
        let mut outcome = receive(&mut replica, &stream);
        if outcome.is_ok() && self.rng.u32(..6) == 0 {
            outcome = replica.settle();
        }
        self.copy_options.faults.fail_after(None);
        self.check_commits(COPY);
        match outcome {
            Ok(()) => {
                assert!(!whole || replica.log().mark() == log.mark(), "the copy has not caught up");
                self.replica = Some(replica);
            }
            Err(error) => {
                assert!(failing, "{error}");
                let shown = replica.log().mark();
                replica.into_writer().lose_power(&mut self.rng);
                self.replica = Some(Replica::open(&self.dir.path().join("copy"), self.copy_options.clone()).unwrap());
                assert!(self.log(COPY).mark().covers(&shown));
                self.shipper = None;
                self.listen(COPY);
            }
        }
    }

    /// Each commit names every bucket that differs from the commit before.
    fn check_commits(&mut self, side: usize) {
        let (commits, last) = &mut self.heard[side];
        for commit in commits.lock().drain(..) {
            let before = last.replace(commit.view.position()).map(|position| &self.checkpoints[&position]);
            let Touched::Buckets(hashes) = &commit.touched else { continue };
            let changed = self.checkpoints[&commit.view.position()].buckets.iter().filter(|&(name, rows)| {
                before.and_then(|before| before.buckets.get(name)).is_none_or(|old| old.last_op != rows.last_op)
            });
            let changed: BTreeSet<u64> = changed.map(|(name, _)| BucketRef::data(name).hash()).collect();
            assert_eq!(hashes.iter().copied().collect::<BTreeSet<_>>(), changed, "side {side}");
        }
    }

    fn step_client(&mut self) {
        let number = self.rng.usize(..12).min(self.rng.usize(..12)).min(self.clients.len());
        if number == self.clients.len() || self.rng.u32(..20) == 0 {
            let client = Client { bucket: self.bucket(), device: Device::default(), seen: Position(0), download: None };
            self.clients.splice(number..self.clients.len().min(number + 1), [client]);
        }
        let side = self.rng.usize(..2);
        let view = self.log(side).view();
        let client = &mut self.clients[number];
        if self.rng.u32(..4) == 0 {
            client.download = None;
        }
        if client.download.is_none()
            && let Some(view) = view.filter(|view| view.position() >= client.seen)
        {
            client.seen = view.position();
            let cursor = view.cursor(BucketRef::data(&client.bucket), client.device.after).unwrap();
            client.download = Some((view, cursor));
        }
        let Some((view, cursor)) = &mut client.download else { return };
        if !(0..self.rng.u32(..12)).all(|_| client.device.take_one(cursor)) {
            let expected = self.checkpoints[&view.position()].buckets.get(&client.bucket).cloned().unwrap_or_default();
            client.device.complete(view, &client.bucket, &expected);
            client.download = None;
        }
    }

    fn finish(mut self) {
        let mut writer = self.writer.take().unwrap();
        let mut replica = self.replica.take().unwrap();
        self.author.finish(&mut writer, &mut Batch::default());
        writer.settle().unwrap();
        let stream = shipped(&mut Shipper::new(writer.log(), replica.resume()).unwrap());
        receive(&mut replica, &stream).unwrap();
        replica.settle().unwrap();
        let read_only = Log::open_read_only(&self.dir.path().join("agent")).unwrap();
        for log in [&writer.log(), replica.log(), &read_only] {
            let view = log.view().unwrap();
            self.author.check(&view);
            for client in &self.clients {
                let expected = self.author.buckets.get(&client.bucket).cloned().unwrap_or_default();
                client.device.clone().sync(&view, &client.bucket, &expected);
            }
            assert_eq!(log.damage(), None);
        }
    }
}

#[test]
fn clients_converge_whatever_is_compacted_or_lost() {
    for seed in 0..std::env::var("SEEDS").map_or(30, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..400).for_each(|_| world.step());
        world.finish();
    }
}

#[test]
fn parsers_survive_mangled_input() {
    let (mut rng, mut batch, mut author) = (Rng::with_seed(1), Batch::default(), Author::default());
    for (bucket, row, data) in [("a", 1, Some(&b"{}"[..])), ("b", 1, Some(b"{}")), ("a", 1, None)] {
        author.write(&mut batch, bucket, row, data);
    }
    let (mut message, mut packed) = (Vec::new(), Vec::new());
    Message::write(&mut message, &Event::Hello { header: header(1), generation: 1 }, b"payload");
    block::pack(&mut packed, &[7; 600], block::Codec::Zstd);
    for sample in [batch.encode(true).to_vec(), message, packed] {
        for _ in 0..3000 {
            let mut bytes = sample.clone();
            for _ in 0..rng.u32(..4) {
                bytes[rng.usize(..sample.len())] = rng.u8(..) >> rng.u32(..8);
            }
            fuzz(&bytes[rng.usize(..2) * rng.usize(..bytes.len())..]);
            fuzz(&bytes[..rng.usize(..bytes.len())]);
            let taken = Message::take(&mut BytesMut::from(&bytes[..]));
            assert!(bytes == sample || !matches!(taken, Ok(Some(_))), "a changed message was accepted");
        }
    }
}
