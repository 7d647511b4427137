-- In milliseconds. It is null for what an earlier release stored.
ALTER TABLE log_chunks ADD COLUMN received_at BIGINT;

-- These repeat parts of `booking`, so that the database can sum them. The last three are 0 or 1.
ALTER TABLE spending ADD COLUMN agent TEXT;
ALTER TABLE spending ADD COLUMN cost BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN is_partial BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN is_last BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spending ADD COLUMN is_last_of_agent BIGINT NOT NULL DEFAULT 0;
UPDATE spending SET
    agent = json_extract(booking, '$.agent'),
    cost = MIN(COALESCE(json_extract(booking, '$.cost'), 0), 1099511627776),
    tokens = (SELECT MIN(TOTAL(counts.value), 1099511627776)
        FROM json_each(booking, '$.usage.models') AS models, json_each(models.value) AS counts),
    is_partial = NOT json_extract(booking, '$.is_priced') OR COALESCE(json_extract(booking, '$.usage.is_partial'), 0)
        OR NOT EXISTS (SELECT 1 FROM json_each(booking, '$.usage.models'));
UPDATE spending SET
    is_last = NOT EXISTS (SELECT 1 FROM spending AS later WHERE later.job = spending.job AND later.number > spending.number),
    is_last_of_agent = NOT EXISTS (SELECT 1 FROM spending AS later
        WHERE later.job = spending.job AND later.number > spending.number AND later.agent IS spending.agent);
DROP INDEX spending_by_day;
CREATE INDEX spending_by_day ON spending
    (day, repository, agent, person, submitted_at, cost, tokens, is_partial, is_last, is_last_of_agent);
