//! What the rules made of one row.

use std::collections::BTreeSet;
use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::Target;
use crate::rules::{EvalError, Sink, id_of};

#[derive(Default)]
pub struct Produced {
    pub max_row_bytes: usize,
    /// The ids of the buckets for which the row was too large.
    pub oversized: BTreeSet<String>,
    /// With the id of the bucket or lookup whose rule failed.
    pub error: Option<(String, EvalError)>,
    seed: u64,
    /// Rows that clients read alike then hash alike: neither order nor null members count.
    hashes_members: bool,
    /// Of the JSON that was rendered last.
    content_hash: u64,
    /// Where that is in the text. It is there once, however many buckets get it.
    json: Option<Range<usize>>,
    text: String,
    items: Vec<Item>,
}

struct Item {
    lookup: bool,
    /// Bucket, table, id and data, as ranges of the text.
    parts: [Range<usize>; 4],
    content_hash: u64,
}

impl Item {
    #[inline]
    fn target<'a>(&self, text: &'a str) -> Target<'a> {
        let part = |index: usize| &text[self.parts[index].clone()];
        Target { lookup: self.lookup, bucket: part(0), table: part(1), id: part(2) }
    }
}

impl Produced {
    pub fn new(max_row_bytes: usize, seed: u64, hashes_members: bool) -> Self {
        Self { max_row_bytes, seed, hashes_members, ..Self::default() }
    }

    pub fn clear(&mut self) {
        self.text.clear();
        self.json = None;
        self.items.clear();
        self.oversized.clear();
    }

    #[inline]
    fn keep(&mut self, part: &str) -> Range<usize> {
        self.text.push_str(part);
        self.text.len() - part.len()..self.text.len()
    }

    #[inline]
    fn add(&mut self, lookup: bool, target: [&str; 3], data: Range<usize>, content_hash: u64) {
        let (bucket, table, id) = (self.keep(target[0]), self.keep(target[1]), self.keep(target[2]));
        self.items.push(Item { lookup, parts: [bucket, table, id, data], content_hash });
    }

    /// Each target once, with the data that was first given for it and that data's hash.
    pub fn sorted(&mut self) -> impl Iterator<Item = (Target<'_>, &[u8], u64)> {
        let text = self.text.as_str();
        self.items.sort_by(|a, b| a.target(text).cmp(&b.target(text)));
        self.items.dedup_by(|a, b| a.target(text) == b.target(text));
        self.items.iter().map(|item| (item.target(text), &text.as_bytes()[item.parts[3].clone()], item.content_hash))
    }
}

impl Sink for Produced {
    fn members(&mut self, json: &str, members: &[Range<usize>]) {
        self.json = None;
        let hash = |part: Range<usize>| xxh3_64_with_seed(&json.as_bytes()[part], self.seed);
        self.content_hash = match self.hashes_members {
            true => members.iter().cloned().map(hash).fold(0, u64::wrapping_add),
            false => hash(0..json.len()),
        };
    }

    fn row(&mut self, bucket: &str, table: &str, id: &str, json: &str) {
        if json.len() > self.max_row_bytes {
            self.oversized.insert(id_of(bucket).to_owned());
        } else {
            let data = self.json.take().unwrap_or_else(|| self.keep(json));
            self.json = Some(data.clone());
            self.add(false, [bucket, table, id], data, self.content_hash);
        }
    }

    fn lookup(&mut self, key: &str, value: &str) {
        self.add(true, [key, "", value], 0..0, xxh3_64_with_seed(&[], self.seed));
    }

    fn error(&mut self, id: &str, error: &EvalError) {
        self.error.get_or_insert_with(|| (id.to_owned(), *error));
    }
}
