-- Notes, for so many milliseconds, the offer of a worker that belongs to another shard. It gets no
-- job here, but no job that it could run is refused or ended for lack of a worker.
local offer, lifetime = cjson.decode(ARGV[1]), tonumber(ARGV[2])

call('ZADD', LEASES_ELSEWHERE, now() + lifetime, offer.worker .. ELSEWHERE)
roster.enrol_elsewhere(offer)
for _, queue in ipairs(lifetime > 0 and not offer.draining and offer.queues or {}) do
  note_vision(offer, queue)
end
roster.drop_dead_workers()
return 1
