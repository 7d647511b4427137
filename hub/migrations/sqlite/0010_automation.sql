ALTER TABLE forges ADD COLUMN app_id INTEGER;

-- The kind of a job's cause, and the name of its schedule, trigger or campaign.
ALTER TABLE job_summaries ADD COLUMN cause TEXT;
ALTER TABLE job_summaries ADD COLUMN cause_name TEXT;
CREATE INDEX summaries_by_cause ON job_summaries (cause_name, submitted_at) WHERE cause_name IS NOT NULL;

-- The pull request of a published branch, and the latest job that was published to it. `due_at` is when to look at it
-- again, or null for never. `record` is JSON: the follow-ups that it has had.
CREATE TABLE pull_requests (
  branch_of TEXT PRIMARY KEY,
  job TEXT NOT NULL,
  url TEXT NOT NULL,
  state TEXT NOT NULL,
  due_at INTEGER,
  record TEXT NOT NULL
);
CREATE INDEX pull_requests_by_job ON pull_requests (job);
CREATE INDEX pull_requests_by_url ON pull_requests (LOWER(url));
CREATE INDEX due_pull_requests ON pull_requests (due_at) WHERE due_at IS NOT NULL;
-- The first look fills in the URL.
INSERT INTO pull_requests
  SELECT latest.branch_of, id, '', 'open', 0, '{}'
  FROM (
    SELECT branch_of, MAX(sequence) AS newest FROM jobs JOIN publications ON job = id
    WHERE branch_of IN (SELECT branch_of FROM published_branches WHERE record NOT LIKE '%"pull":null%')
    GROUP BY branch_of
  ) AS latest JOIN jobs ON sequence = newest;

-- Triggers and campaigns. `plan` is JSON and never changes; `progress` is JSON, with a trigger's cursor.
CREATE TABLE automations (
  id TEXT PRIMARY KEY,
  name TEXT NOT NULL UNIQUE,
  owner TEXT NOT NULL,
  state TEXT NOT NULL,
  reason TEXT,
  budget INTEGER NOT NULL,
  created_at INTEGER NOT NULL,
  resumed_at INTEGER NOT NULL,
  plan TEXT NOT NULL,
  progress TEXT NOT NULL
);

-- The work for one cause of a trigger, or for one repository of a campaign. Its id is that of its first job.
-- `subject` is the issue or the pull request. `has_failed` counts once `decided_at` is set.
CREATE TABLE automation_runs (
  id TEXT PRIMARY KEY,
  automation TEXT NOT NULL,
  position INTEGER NOT NULL,
  repository TEXT NOT NULL,
  subject TEXT,
  state TEXT NOT NULL,
  is_open BOOLEAN NOT NULL,
  job TEXT,
  has_failed BOOLEAN NOT NULL,
  decided_at INTEGER,
  record TEXT NOT NULL
);
CREATE INDEX runs_by_automation ON automation_runs (automation, position);
CREATE INDEX open_runs ON automation_runs (automation, position) WHERE is_open;
CREATE INDEX runs_by_subject ON automation_runs (repository, subject) WHERE subject IS NOT NULL;
CREATE INDEX runs_by_job ON automation_runs (job) WHERE job IS NOT NULL;

-- What a trigger last saw of an open issue or pull request, as JSON.
CREATE TABLE seen_issues (
  automation TEXT NOT NULL,
  subject TEXT NOT NULL,
  record TEXT NOT NULL,
  PRIMARY KEY (automation, subject)
);
