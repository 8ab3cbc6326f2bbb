-- Routes a detached job's frames to one more gateway. Returns its view, if it is this owner's.
local id, owner, gateway = unpack(ARGV)
local MAX_ROUTES = 4 -- A reader whose route is dropped still follows the log, only later.
local job = get(id, 'owner', 'gateway', 'routes', 'view', 'worker')
if job.owner ~= owner or job.gateway ~= '' then
  return nil
end
local routes = { gateway }
for route in string.gmatch(job.routes, '%S+') do
  if route ~= gateway and #routes < MAX_ROUTES then
    table.insert(routes, route)
  end
end
set(id, 'routes', table.concat(routes, ' '))
if job.worker then -- Its permit has the old routes.
  call('DEL', permits_key(job.worker))
end
return job.view
