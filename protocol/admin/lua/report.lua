-- Stores a gateway's report. As a script it runs in a full Redis.
call('SET', cell .. 'gateway:' .. ARGV[1], ARGV[2], 'PX', ARGV[3])
