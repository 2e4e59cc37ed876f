-- Repeatable randomness, part of version 1 of the catalog.
--
-- DuckDB's hash(), random() and SAMPLE change with its version or thread count, so these use md5
-- and integer arithmetic alone. No product passes 2^64, which DuckDB would refuse.

-- 31 bits from a seed and a label. For a constant seed, DuckDB computes it once per query.
CREATE MACRO _index.coefficient(seed, label) AS
    ('0x' || md5(label || ':' || seed::VARCHAR)[1:8])::UBIGINT >> 1::UBIGINT;

-- 32 bits: a random linear form in the two halves of the key, modulo a prime. A draw_key is
-- random already, so that is enough to make the draws of different seeds independent.
CREATE MACRO _index.linear(key, seed, label) AS (
    (key::UBIGINT >> 32::UBIGINT) * _index.coefficient(seed, label || 'a')
    + (key::UBIGINT & 4294967295::UBIGINT) * _index.coefficient(seed, label || 'b')
    + _index.coefficient(seed, label || 'c')
) % 4294967291::UBIGINT;

-- A multiply-xorshift, which hides the linear form when keys are not random, as 1, 2, 3 are not.
CREATE MACRO _index.stir(bits) AS
    (xor(bits, bits >> 15::UBIGINT) * 2246822519::UBIGINT) & 4294967295::UBIGINT;

-- A draw from (0, 1) with 52 random bits, so that ties are too rare to disturb an ORDER BY.
-- Each `salt` gives a stream of its own.
CREATE MACRO _index.draw(key, seed, salt) AS (
    (
        (_index.stir(_index.linear(key, seed, salt || '.high')) << 20::UBIGINT)
        | (_index.linear(key, seed, salt || '.low') & 1048575::UBIGINT)
    )::DOUBLE + 0.5::DOUBLE
) / 4503599627370496::DOUBLE;

-- uniform(draw_key, 7): a number in (0, 1), the same for this sample and seed on any machine.
CREATE MACRO uniform(draw_key, seed) AS _index.draw(draw_key, seed, 'uniform');

-- gumbel(draw_key, 7): standard Gumbel noise. The top k by `score / t + gumbel(...)` are a sample
-- without replacement from softmax(score / t).
CREATE MACRO gumbel(draw_key, seed) AS -ln(-ln(_index.draw(draw_key, seed, 'gumbel')));

-- bucket(slide, 100): a number from 0 to n - 1 that depends on the value's text alone.
CREATE MACRO bucket(value, n) AS (('0x' || md5(value::VARCHAR)[1:15])::BIGINT % n)::BIGINT;
