-- Stores pairs of name and card. As a script it runs in a full Redis, whose work needs this worker.
call('HSET', cell .. 'models', unpack(ARGV, 2))
call('EXPIRE', cell .. 'models', ARGV[1])
