-- Published quality rules, over the struct that `annotate --text-stats` makes. Each is true for a
-- text to keep. A user's own macro of the same name stays.

-- Rae et al. 2021, "Scaling Language Models", appendix A.
CREATE MACRO IF NOT EXISTS gopher_quality(stats) AS
    stats.words BETWEEN 50 AND 100000
    AND stats.mean_word_length BETWEEN 3 AND 10
    AND stats.hashes_per_word <= 0.1::FLOAT
    AND stats.ellipses_per_word <= 0.1::FLOAT
    AND stats.bullet_lines <= 0.9::FLOAT
    AND stats.ellipsis_lines <= 0.3::FLOAT
    AND stats.alphabetic_words >= 0.8::FLOAT
    AND stats.stop_words >= 2;

-- The same paper's table A1.
CREATE MACRO IF NOT EXISTS gopher_repetition(stats) AS
    stats.words > 0
    AND stats.duplicate_lines <= 0.3::FLOAT
    AND stats.duplicate_paragraphs <= 0.3::FLOAT
    AND stats.duplicate_line_chars <= 0.2::FLOAT
    AND stats.duplicate_paragraph_chars <= 0.2::FLOAT
    AND stats.top_2gram_chars <= 0.2::FLOAT
    AND stats.top_3gram_chars <= 0.18::FLOAT
    AND stats.top_4gram_chars <= 0.16::FLOAT
    AND stats.duplicate_5gram_chars <= 0.15::FLOAT
    AND stats.duplicate_6gram_chars <= 0.14::FLOAT
    AND stats.duplicate_7gram_chars <= 0.13::FLOAT
    AND stats.duplicate_8gram_chars <= 0.12::FLOAT
    AND stats.duplicate_9gram_chars <= 0.11::FLOAT
    AND stats.duplicate_10gram_chars <= 0.1::FLOAT;

-- FineWeb's own rules, at the defaults of datatrove 0.10's FineWebQualityFilter.
CREATE MACRO IF NOT EXISTS fineweb_quality(stats) AS
    stats.punctuated_lines >= 0.12::FLOAT
    AND stats.short_lines <= 0.67::FLOAT
    AND stats.duplicate_line_chars <= 0.01::FLOAT
    AND stats.newlines_per_word <= 0.3::FLOAT;
