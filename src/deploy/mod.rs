//! The supervisor of `slotcar run`: several versions in one folder, and reloads.
