-- Make any query that reads the clock fail to bind, by hiding those functions behind macros that
-- take other arguments. The binder would turn epoch(now()) into a plain number. Takes nothing.

CREATE TEMP MACRO now(a, b, c) AS NULL;
CREATE TEMP MACRO today(a, b, c) AS NULL;
CREATE TEMP MACRO age(a, b, c) AS NULL;
CREATE TEMP MACRO current_date(a, b, c) AS NULL;
CREATE TEMP MACRO current_localtime(a, b, c) AS NULL;
CREATE TEMP MACRO current_localtimestamp(a, b, c) AS NULL;
CREATE TEMP MACRO get_current_time(a, b, c) AS NULL;
CREATE TEMP MACRO get_current_timestamp(a, b, c) AS NULL;
CREATE TEMP MACRO transaction_timestamp(a, b, c) AS NULL;
