-- Instructions, skills and MCP servers. The repository is empty for the whole fleet.
CREATE TABLE agent_context (
  repository TEXT NOT NULL,
  kind TEXT NOT NULL,
  name TEXT NOT NULL,
  record TEXT NOT NULL,
  PRIMARY KEY (repository, kind, name)
);

-- Attachments and the files of skills. The owner is empty once a skill has the file.
CREATE TABLE uploads (
  blob TEXT PRIMARY KEY,
  owner TEXT NOT NULL,
  size INTEGER NOT NULL,
  sha256 TEXT NOT NULL,
  added_at INTEGER NOT NULL
);

-- The jobs that have ended with messages which no agent has had.
CREATE TABLE late_messages (job TEXT PRIMARY KEY);
