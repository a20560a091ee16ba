//! The earlier states from which a memory descends.

use std::sync::Arc;

use crate::index::{Index, WeakIndex};

/// Nearest first. It keeps none of their pages, and forgets those that have gone as it grows.
#[derive(Clone, Default)]
pub(crate) struct Lineage(Option<Arc<Ancestor>>);

struct Ancestor {
    index: WeakIndex,
    older: Lineage,
}

impl Lineage {
    pub fn push(&mut self, index: &Index) {
        let older = self.ancestors().find(|ancestor| ancestor.index.exists()).cloned();
        self.0 = Some(Arc::new(Ancestor { index: index.downgrade(), older: Self(older) }));
    }

    pub fn indexes(&self) -> impl Iterator<Item = &WeakIndex> {
        self.ancestors().map(|ancestor| &ancestor.index)
    }

    fn ancestors(&self) -> impl Iterator<Item = &Arc<Ancestor>> {
        std::iter::successors(self.0.as_ref(), |ancestor| ancestor.older.0.as_ref())
    }
}

impl Drop for Lineage {
    /// A loop, since a lineage can be far longer than a stack is deep.
    fn drop(&mut self) {
        let mut next = self.0.take();
        while let Some(mut ancestor) = next.and_then(Arc::into_inner) {
            next = ancestor.older.0.take();
        }
    }
}
