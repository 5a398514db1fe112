//! What a newly wanted set of rules means for the versions that exist.

pub struct Known<'a> {
    pub name: &'a str,
    pub fingerprint: u128,
    pub has_served: bool,
    pub retired: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    /// The version that has these rules already, so that it needs no snapshot.
    pub reuse: Option<String>,
    /// Pending versions that are no longer wanted.
    pub discard: Vec<String>,
}

/// `versions` are oldest first. With no `wanted` fingerprint, none of them will do.
pub fn plan(wanted: Option<u128>, target: Option<&str>, versions: &[Known]) -> Plan {
    let fitting = versions.iter().filter(|version| Some(version.fingerprint) == wanted && !version.retired);
    let reuse = fitting.max_by_key(|version| Some(version.name) == target).map(|version| version.name);
    let pending =
        versions.iter().filter(|version| !version.has_served && !version.retired && Some(version.name) != reuse);
    Plan { reuse: reuse.map(str::to_owned), discard: pending.map(|version| version.name.to_owned()).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_rules_are_reused_and_only_pending_versions_are_discarded() {
        let version = |name, fingerprint, has_served, retired| Known { name, fingerprint, has_served, retired };
        let versions = [
            version("v1", 1, false, true),
            version("v2", 2, true, false),
            version("v3", 3, true, false),
            version("v4", 4, false, false),
        ];
        let expect = |wanted, reuse: Option<&str>, discard: &[&str]| {
            let found = plan(wanted, Some("v4"), &versions);
            assert_eq!(
                (found.reuse.as_deref(), found.discard),
                (reuse, discard.iter().map(|name| name.to_string()).collect())
            );
        };
        expect(Some(4), Some("v4"), &[]);
        expect(Some(3), Some("v3"), &["v4"]);
        expect(Some(2), Some("v2"), &["v4"]);
        expect(Some(1), None, &["v4"]);
        expect(Some(5), None, &["v4"]);
        expect(None, None, &["v4"]);
    }
}
