//! Pages, their index and the snapshot tree.
