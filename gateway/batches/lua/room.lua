-- Why an owner has no room for this many waiting lines, besides their text. Nil if it has.
return accounts.lines_refusal(ARGV[1], ARGV[2] * LINE_OVERHEAD)
