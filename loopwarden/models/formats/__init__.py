"""Messages, tools and replies as providers take and give them. `wire` has what the formats share."""
