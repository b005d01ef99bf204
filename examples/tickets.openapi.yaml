openapi: 3.1.0
info: {title: Help desk, version: "1"}
paths:
  /tickets:
    get:
      operationId: list_tickets
      summary: List the customer's support tickets, newest first.
      parameters:
        - {name: state, in: query, schema: {type: string, enum: [open, closed]}}
    post:
      operationId: open_ticket
      summary: Report a new problem to support. First check that no open ticket covers it.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Ticket"}
  /tickets/{id}:
    parameters: [$ref: "#/components/parameters/Id"]
    delete:
      operationId: delete_ticket
      summary: Erase a ticket and its history.
  /tickets/{id}/close:
    parameters: [$ref: "#/components/parameters/Id"]
    post:
      operationId: close_ticket
      summary: Close a ticket once the customer says that the problem is solved.
components:
  parameters:
    Id: {name: id, in: path, required: true, description: The ticket's number., schema: {type: integer}}
  schemas:
    Ticket:
      type: object
      required: [id, title, priority]
      properties:
        id: {type: integer, readOnly: true}
        title: {type: string, description: The problem in one line.}
        priority: {type: string, enum: [normal, urgent]}
