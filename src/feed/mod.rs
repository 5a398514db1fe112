//! All that a server needs of the agents, in process or over HTTP.
