CREATE TABLE todos (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  owner_id text NOT NULL,
  title text NOT NULL,
  done boolean NOT NULL DEFAULT false
);
INSERT INTO todos (owner_id, title) VALUES ('u1', 'Try slotcar'), ('u1', 'Change sync.yaml'), ('u2', 'Stay private');

CREATE ROLE slotcar LOGIN REPLICATION PASSWORD 'trial';
GRANT SELECT ON todos TO slotcar;
CREATE PUBLICATION powersync FOR TABLE todos;
