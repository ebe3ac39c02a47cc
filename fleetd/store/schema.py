"""The journal's format, as the steps that lead to it. The format version is the number of steps applied.

A released step is never edited. A change of format is one more step, with a test that opens a journal of the
version before it.
"""

APPLICATION_ID = 0x666C7464

MIGRATIONS = [
    """
    CREATE TABLE meta (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
    INSERT INTO meta VALUES ('seq', 0), ('number', 0);

    CREATE TABLE trees (id TEXT PRIMARY KEY, unfinished INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX trees_unfinished ON trees (id) WHERE unfinished;

    CREATE TABLE agents (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, tree TEXT NOT NULL, lineage TEXT NOT NULL,
        name TEXT NOT NULL, ended_at REAL, body BLOB NOT NULL);
    CREATE INDEX agents_tree ON agents (tree);
    CREATE INDEX agents_name ON agents (name);
    CREATE INDEX agents_trunks ON agents (number) WHERE id = tree;
    -- The agents to load at start-up: live ones, and ended ones whose last request was never settled.
    CREATE TABLE open_agents (number INTEGER PRIMARY KEY);

    CREATE TABLE mail (id INTEGER PRIMARY KEY, agent TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX mail_agent ON mail (agent);

    CREATE TABLE preambles (id TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY, agent TEXT NOT NULL, turn INTEGER NOT NULL, opens INTEGER NOT NULL,
        body BLOB NOT NULL);
    CREATE INDEX entries_agent ON entries (agent);
    CREATE INDEX entries_opening ON entries (agent) WHERE opens;

    CREATE TABLE events (seq INTEGER PRIMARY KEY, tree TEXT NOT NULL, lineage TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX events_tree ON events (tree);

    CREATE TABLE keys (key TEXT PRIMARY KEY, tree TEXT NOT NULL, agent TEXT NOT NULL) WITHOUT ROWID;
    CREATE INDEX keys_tree ON keys (tree);

    CREATE TABLE checkpoints (
        tree TEXT NOT NULL, root TEXT NOT NULL, number INTEGER NOT NULL, before TEXT NOT NULL, after TEXT NOT NULL,
        undone INTEGER NOT NULL, PRIMARY KEY (tree, root, number)) WITHOUT ROWID;

    CREATE TABLE usage (
        day TEXT NOT NULL, tree TEXT NOT NULL, model TEXT NOT NULL, name TEXT NOT NULL, requests INTEGER NOT NULL,
        input INTEGER NOT NULL, tokens INTEGER NOT NULL, cached INTEGER NOT NULL, pico INTEGER NOT NULL,
        assumed INTEGER NOT NULL, PRIMARY KEY (day, tree, model)) WITHOUT ROWID;
    """,
    """
    -- `record` is a checkpoint's id in the snapshot store. A row of format 1 has none until it is first used.
    -- A row with `activities` is a turn whose last scan failed. Its `record` is still a recording.
    ALTER TABLE checkpoints ADD COLUMN record TEXT;
    ALTER TABLE checkpoints ADD COLUMN activities BLOB;
    """,
    """
    -- The person's instructions, skills, commands and roles, as each tree found them. `id` is a hash of `body`.
    CREATE TABLE setups (id TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE tree_setups (tree TEXT PRIMARY KEY, setup TEXT NOT NULL) WITHOUT ROWID;
    CREATE INDEX tree_setups_setup ON tree_setups (setup);

    -- A tree's MCP tools can take megabytes and never change, so they are kept out of its record, which often does.
    CREATE TABLE mcp_tools (tree TEXT PRIMARY KEY, body BLOB NOT NULL);
    """,
    """
    -- From this format on, an opening in `entries` can stand for the entries of another conversation.

    -- The index of a search: what was said in an entry, with its case folded. It is built when a search needs it, and
    -- the row `said` of `meta` has the id of the last entry that has been looked at.
    CREATE TABLE said (entry INTEGER PRIMARY KEY, tree TEXT NOT NULL, agent TEXT NOT NULL, text BLOB NOT NULL);
    CREATE INDEX said_tree ON said (tree, agent);
    INSERT INTO meta VALUES ('said', 0);

    -- These tell which checkpoints came after a turn. Their moments are values of the counter `number`.
    CREATE TABLE turn_ends (
        tree TEXT NOT NULL, agent TEXT NOT NULL, turn INTEGER NOT NULL, moment INTEGER NOT NULL,
        PRIMARY KEY (tree, agent, turn)) WITHOUT ROWID;
    ALTER TABLE checkpoints ADD COLUMN first_write INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE checkpoints ADD COLUMN last_write INTEGER NOT NULL DEFAULT 0;
    """,
]
