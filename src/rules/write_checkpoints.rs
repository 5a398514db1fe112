//! Custom write checkpoints: values that the app's backend writes to a table, one for each client.
//!
//! Invariant: they are stored as lookups, so a value is read from the same view as the rows that were
//! committed with it.

use std::ops::ControlFlow;

use super::{Lookups, Rules, key};
use crate::value::Value;

impl Rules {
    pub fn has_custom_write_checkpoints(&self) -> bool {
        !self.plan.write_checkpoints.is_empty()
    }

    /// The greatest that the client has. No SDK can wait for a negative one.
    pub fn custom_write_checkpoint<L: Lookups>(
        &self,
        user_id: &str,
        client_id: &str,
        lookups: &mut L,
    ) -> Result<Option<u64>, L::Error> {
        let parts = [user_id, client_id].map(|text| {
            let mut part = String::new();
            key::write(&mut part, &Value::Text(text.into()));
            part
        });
        let mut latest = None;
        for id in &self.plan.write_checkpoints {
            lookups.get(&key::name(id.as_str(), parts.iter().map(String::as_str)), &mut |value| {
                latest = latest.max(value.parse().ok());
                ControlFlow::Continue(())
            })?;
        }
        Ok(latest)
    }

    /// What the release of format 1 stored for these rules.
    pub fn fingerprint_in_format_1(&self) -> u128 {
        let compiled = self.has_custom_write_checkpoints().then(|| Rules::compile(self.source()).ok()).flatten();
        compiled.map_or(self.fingerprint, |rules| rules.without_custom_write_checkpoints().fingerprint)
    }

    /// The rules as a history of format 1 has them, whose release raised no events.
    pub fn without_custom_write_checkpoints(mut self) -> Rules {
        let (own, walked) = (std::mem::take(&mut self.plan.write_checkpoints), self.plan.streams_by_id());
        self.plan.lookups.retain(|id, _| !own.contains(id) || walked.contains_key(id.as_str()));
        Rules { fingerprint: self.plan.fingerprint(self.value_options), streams_by_id: Default::default(), ..self }
    }
}
