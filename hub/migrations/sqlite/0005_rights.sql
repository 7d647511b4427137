-- Whether a person reads the jobs of every repository. Viewers did before this was a grant, and keep that.
ALTER TABLE principals ADD COLUMN all_repositories BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE principals SET all_repositories = TRUE WHERE role = 'viewer' AND NOT revoked;
ALTER TABLE tokens ADD COLUMN all_repositories BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE tokens SET all_repositories = TRUE WHERE role = 'viewer';
ALTER TABLE api_tokens ADD COLUMN all_repositories BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE api_tokens SET all_repositories = TRUE WHERE role = 'viewer';

-- Jobs that were submitted under this name before then are those of somebody who has been revoked.
ALTER TABLE principals ADD COLUMN owns_since BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN submitted_at BIGINT NOT NULL DEFAULT 0;

DELETE FROM repository_users WHERE person IN (SELECT name FROM principals WHERE kind = 'person' AND revoked);
UPDATE secrets SET users = (SELECT json_group_array(value) FROM json_each(users)
    WHERE value NOT IN (SELECT name FROM principals WHERE kind = 'person' AND revoked));
CREATE INDEX repositories_by_user ON repository_users (person);

-- What stays of a job that was erased: enough to tell who may read its events, and to refuse its id.
CREATE TABLE removed_jobs (
    id TEXT PRIMARY KEY,
    submitter TEXT NOT NULL,
    repository TEXT,
    submitted_at BIGINT NOT NULL
);

-- The jobs whose variables are not encrypted yet. The hub empties this once it has its master key.
CREATE TABLE unsealed_jobs (id TEXT PRIMARY KEY);
INSERT INTO unsealed_jobs SELECT id FROM jobs WHERE record NOT LIKE '%"env":{}%';
