//! What operators reach over HTTP: probes, admin routes and the status page.
