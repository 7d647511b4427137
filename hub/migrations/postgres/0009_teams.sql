-- `daily_budget` is in millionths of a dollar. `provider_groups` is JSON: the role that each group gives.
CREATE TABLE teams (
    name TEXT COLLATE "C" PRIMARY KEY,
    share BIGINT NOT NULL,
    daily_budget BIGINT,
    provider_groups TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

-- `added_by` is `hub`, `team` or `provider`.
CREATE TABLE team_members (
    team TEXT COLLATE "C" NOT NULL REFERENCES teams (name),
    person TEXT COLLATE "C" NOT NULL,
    role TEXT NOT NULL,
    added_by TEXT NOT NULL,
    PRIMARY KEY (team, person)
);
CREATE INDEX teams_by_member ON team_members (person);

-- A team's secrets, schedules, triggers and campaigns need no column: their names start with the team's and a dot.
ALTER TABLE repositories ADD COLUMN team TEXT COLLATE "C";
ALTER TABLE tokens ADD COLUMN team TEXT COLLATE "C";
-- Only a node has it.
ALTER TABLE principals ADD COLUMN team TEXT COLLATE "C";
ALTER TABLE job_summaries ADD COLUMN team TEXT COLLATE "C";
CREATE INDEX summaries_by_team ON job_summaries (team) WHERE team IS NOT NULL;
CREATE INDEX summaries_in_inbox ON job_summaries (sequence) WHERE need IS NOT NULL;
ALTER TABLE removed_jobs ADD COLUMN team TEXT COLLATE "C";
ALTER TABLE spending ADD COLUMN team TEXT COLLATE "C";
DROP INDEX spending_by_day;
CREATE INDEX spending_by_day ON spending
    (day, team, repository, agent, person, submitted_at, cost, tokens, is_partial, is_last, is_last_of_agent);

-- The people who sign in by OpenID Connect. `subject` is null while an admin lets an account claim the name.
-- `valid_until` is null before that, and once they are revoked. The refresh token is encrypted under the master key.
CREATE TABLE identities (
    person TEXT COLLATE "C" PRIMARY KEY,
    issuer TEXT,
    subject TEXT,
    sealed_token BYTEA,
    renew_at BIGINT,
    valid_until BIGINT,
    UNIQUE (issuer, subject)
);

-- The terminals that wait for somebody to confirm their code. `person` is who has.
CREATE TABLE device_codes (
    secret_sha256 TEXT PRIMARY KEY,
    code TEXT NOT NULL UNIQUE,
    address TEXT NOT NULL,
    person TEXT,
    expires_at BIGINT NOT NULL
);
