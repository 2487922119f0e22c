-- A Wireshark dissector for switchsum's packets: wireshark -X lua_script:switchsum.lua FILE
-- For another UDP port than the default, use "Decode As", or -d udp.port==PORT,switchsum.

local HEADER_BYTES, DEFAULT_PORT = 16, 48864
local KINDS = { [1] = "contribution", [2] = "result" }

local protocol = Proto("switchsum", "switchsum aggregation")
local header = {
    { ProtoField.uint8("switchsum.version", "Version"), 0, 1 },
    { ProtoField.uint8("switchsum.kind", "Kind", base.DEC, KINDS), 1, 1 },
    { ProtoField.uint16("switchsum.slot", "Slot"), 2, 2 },
    { ProtoField.uint32("switchsum.lease", "Lease"), 4, 4 },
    { ProtoField.uint32("switchsum.round", "Round"), 8, 4 },
    { ProtoField.uint16("switchsum.exponent", "Exponent of the next block"), 12, 2 },
}
local word = ProtoField.uint32("switchsum.word", "Word", base.HEX)

local fields = { word }
for _, field in ipairs(header) do
    table.insert(fields, field[1])
end
protocol.fields = fields

function protocol.dissector(data, packet, tree)
    if data:len() < HEADER_BYTES then
        return 0
    end
    local top = tree:add(protocol, data())
    for _, field in ipairs(header) do
        top:add(field[1], data(field[2], field[3]))
    end
    local count = math.floor((data:len() - HEADER_BYTES) / 4)
    if count > 0 then
        local words = top:add(data(HEADER_BYTES, 4 * count), count .. " words")
        for index = 0, count - 1 do
            words:add(word, data(HEADER_BYTES + 4 * index, 4))
        end
    end
    packet.cols.protocol = "switchsum"
    packet.cols.info = string.format("%s lease %.0f slot %d round %.0f",
        KINDS[data(1, 1):uint()] or "unknown", data(4, 4):uint(), data(2, 2):uint(), data(8, 4):uint())
    return data:len()
end

DissectorTable.get("udp.port"):add(DEFAULT_PORT, protocol)
