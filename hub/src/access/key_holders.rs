//! Remembers who holds each key that has called, so that a call needs no read of the database.

use crate::access::people::Principal;
use crate::storage::db::StoreResult;
use parking_lot::{Mutex, MutexGuard};

use std::collections::HashMap;

#[derive(Default)]
pub(crate) struct KeyHolders(Mutex<Known>);

#[derive(Default)]
struct Known {
    holders: HashMap<String, Principal>,
    revocations: u64,
}

impl KeyHolders {
    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock()
    }

    pub(crate) async fn get_or_read(
        &self,
        key_sha256: &str,
        read: impl Future<Output = StoreResult<Option<Principal>>>,
    ) -> StoreResult<Option<Principal>> {
        let revocations = {
            let known = self.lock();
            if let Some(holder) = known.holders.get(key_sha256) {
                return Ok(Some(holder.clone()));
            }
            known.revocations
        };
        let holder = read.await?;
        let mut known = self.lock();
        // A read that a revocation has overtaken may be from before it.
        if let Some(holder) = holder.as_ref().filter(|_| known.revocations == revocations) {
            known.holders.insert(key_sha256.to_owned(), holder.clone());
        }
        Ok(holder)
    }

    /// Must follow every write that takes a key from its holder, or changes their rights.
    pub(crate) fn forget(&self, is_changed: impl Fn(&Principal) -> bool) {
        let mut known = self.lock();
        known.holders.retain(|_, holder| !is_changed(holder));
        known.revocations += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::base::ids::Name;
    use muster_common::fleet::role::Role;

    #[tokio::test]
    async fn a_holder_is_remembered_unless_revoked_after_or_during_the_read() {
        let (holders, name) = (KeyHolders::default(), Name::from_hint("ops"));
        let holder = || Ok(Some(Principal::new(name.clone(), Role::Admin)));
        let is_remembered = async || holders.get_or_read("key", async { Ok(None) }).await.unwrap().is_some();
        holders.get_or_read("key", async { holder() }).await.unwrap();
        assert!(is_remembered().await);
        holders.forget(|holder| holder.name == name);
        assert!(!is_remembered().await);
        let overtaken = async {
            holders.forget(|holder| holder.name == name);
            holder()
        };
        holders.get_or_read("key", overtaken).await.unwrap();
        assert!(!is_remembered().await);
    }
}
