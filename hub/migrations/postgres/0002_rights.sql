ALTER TABLE principals ADD COLUMN all_repositories BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE principals SET all_repositories = TRUE WHERE role = 'viewer' AND NOT revoked;
ALTER TABLE tokens ADD COLUMN all_repositories BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE tokens SET all_repositories = TRUE WHERE role = 'viewer';
ALTER TABLE api_tokens ADD COLUMN all_repositories BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE api_tokens SET all_repositories = TRUE WHERE role = 'viewer';

ALTER TABLE principals ADD COLUMN owns_since BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN submitted_at BIGINT NOT NULL DEFAULT 0;

DELETE FROM repository_users WHERE person IN (SELECT name FROM principals WHERE kind = 'person' AND revoked);
UPDATE secrets SET users = CAST(CAST(users AS JSONB)
    - ARRAY(SELECT name FROM principals WHERE kind = 'person' AND revoked) AS TEXT);
CREATE INDEX repositories_by_user ON repository_users (person);

CREATE TABLE removed_jobs (
    id TEXT COLLATE "C" PRIMARY KEY,
    submitter TEXT NOT NULL,
    repository TEXT COLLATE "C",
    submitted_at BIGINT NOT NULL
);

CREATE TABLE unsealed_jobs (id TEXT COLLATE "C" PRIMARY KEY);
INSERT INTO unsealed_jobs SELECT id FROM jobs WHERE record NOT LIKE '%"env":{}%';
