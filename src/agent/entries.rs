//! The row index as the core sees it: entries are packed going in, and unpacked coming out.

use std::cell::RefCell;

use super::core::packing::{Buffers, Names};
use crate::ids::RowKey;
use crate::state::{RowIndex, Scan, StateError};

pub struct Entries {
    pub index: RowIndex,
    names: Names,
    buffers: RefCell<Buffers>,
}

impl Entries {
    /// The index must have had its redo.
    pub fn new(index: RowIndex) -> Result<Self, StateError> {
        let (mut names, mut scan, mut stored) = (Names::default(), index.scan(Names::keys()), Vec::new());
        while let Some(key) = index.next(&mut scan, &mut stored)? {
            names.load(key, &stored)?;
        }
        Ok(Self { index, names, buffers: RefCell::default() })
    }

    pub fn get(&self, key: RowKey, value: &mut Vec<u8>) -> Result<(), StateError> {
        self.index.get(key, value)?;
        Ok(self.names.unpack(value, &mut self.buffers.borrow_mut())?)
    }

    pub fn set(&mut self, key: RowKey, value: Option<&[u8]>) {
        let store_name = |key, name: &[u8]| self.index.set(key, Some(name));
        let value = value.map(|plain| self.names.pack(plain, self.buffers.get_mut(), store_name));
        self.index.set(key, value);
    }

    pub fn next(&self, scan: &mut Scan, value: &mut Vec<u8>) -> Result<Option<RowKey>, StateError> {
        let Some(key) = self.index.next(scan, value)? else { return Ok(None) };
        self.names.unpack(value, &mut self.buffers.borrow_mut())?;
        Ok(Some(key))
    }
}
