//! `service.yaml`.
