config:
  edition: 3

streams:
  todos:
    auto_subscribe: true
    query: SELECT id, title FROM todos WHERE owner_id = auth.user_id()
