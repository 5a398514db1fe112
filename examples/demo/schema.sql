-- A shared to-do app. Ann is a member of one list, and Bob of both.

CREATE TABLE lists (id text PRIMARY KEY, name text NOT NULL);
CREATE TABLE members (list_id text REFERENCES lists, user_id text, PRIMARY KEY (list_id, user_id));
CREATE TABLE todos (
    id serial PRIMARY KEY,
    list_id text NOT NULL REFERENCES lists,
    title text NOT NULL,
    done boolean NOT NULL DEFAULT false,
    due date
);

INSERT INTO lists VALUES ('home', 'Home'), ('trip', 'Trip to Lisbon');
INSERT INTO members VALUES ('home', 'ann'), ('home', 'bob'), ('trip', 'bob');
INSERT INTO todos (list_id, title, due) VALUES
    ('home', 'Buy milk', '2027-01-04'),
    ('home', 'Fix the tap', NULL),
    ('trip', 'Book flights', '2027-02-01');

CREATE PUBLICATION powersync FOR TABLE lists, members, todos;
