-- Instructions, skills and MCP servers. The repository is empty for the whole fleet.
CREATE TABLE agent_context (
  repository TEXT COLLATE "C" NOT NULL,
  kind TEXT COLLATE "C" NOT NULL,
  name TEXT COLLATE "C" NOT NULL,
  record TEXT NOT NULL,
  PRIMARY KEY (repository, kind, name)
);

-- Attachments and the files of skills. The owner is empty once a skill has the file.
CREATE TABLE uploads (
  blob TEXT PRIMARY KEY,
  owner TEXT NOT NULL,
  size BIGINT NOT NULL,
  sha256 TEXT NOT NULL,
  added_at BIGINT NOT NULL
);

-- The jobs that have ended with messages which no agent has had.
CREATE TABLE late_messages (job TEXT PRIMARY KEY);
