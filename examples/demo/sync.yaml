config:
  edition: 3

streams:
  my_lists:
    auto_subscribe: true
    query: SELECT id, name FROM lists WHERE id IN (SELECT list_id FROM members WHERE user_id = auth.user_id())
  my_todos:
    auto_subscribe: true
    query: SELECT id, title, done FROM todos WHERE list_id IN (SELECT list_id FROM members WHERE user_id = auth.user_id())
