//! Serves tools over the Model Context Protocol, on standard input and output.

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::pin::Pin;

type Answer = Pin<Box<dyn Future<Output = anyhow::Result<String>> + Send>>;

pub struct Tool {
    listed: rmcp::model::Tool,
    run: Box<dyn Fn(Value) -> Answer + Send + Sync>,
}

impl Tool {
    /// The type of its input says what it takes. An error is the model's to read.
    pub fn new<
        In: DeserializeOwned + JsonSchema,
        F: Future<Output = anyhow::Result<String>> + Send + 'static,
    >(
        name: &'static str,
        description: &'static str,
        run: impl Fn(In) -> F + Send + Sync + 'static,
    ) -> Self {
        // Clients want an object at the top, and not a reference to one.
        let settings = schemars::generate::SchemaSettings::draft2020_12()
            .with(|settings| settings.inline_subschemas = true);
        let mut schema =
            settings.into_generator().into_root_schema_for::<In>().as_object().cloned().unwrap_or_default();
        schema.entry("properties").or_insert_with(|| serde_json::json!({}));
        let run = move |input| {
            let answer = serde_json::from_value(input).map(&run);
            Box::pin(async { answer?.await }) as Answer
        };
        Self { listed: rmcp::model::Tool::new(name, description, schema), run: Box::new(run) }
    }

    /// A client may then call it without asking its user.
    pub fn read_only(self) -> Self {
        Self { listed: self.listed.annotate(ToolAnnotations::new().read_only(true)), ..self }
    }
}

pub struct Tools(pub Vec<Tool>);

impl Tools {
    pub async fn call(&self, name: &str, input: Value) -> anyhow::Result<String> {
        match self.0.iter().find(|tool| tool.listed.name == name) {
            Some(tool) => (tool.run)(input).await,
            None => {
                let names = Vec::from_iter(self.0.iter().map(|tool| &*tool.listed.name));
                Err(crate::base::wire::unknown_word(name, &names, "tool").into())
            }
        }
    }

    /// Returns when the client has gone. It is boxed, or each crate that calls it would compile the whole protocol.
    pub fn serve_standard_streams(self) -> Pin<Box<dyn Future<Output = anyhow::Result<()>>>> {
        Box::pin(async {
            self.serve(rmcp::transport::stdio()).await?.waiting().await?;
            Ok(())
        })
    }
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new(super::context::OWN_SERVER, env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.0.iter().map(|tool| tool.listed.clone()).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let call = self.call(&request.name, request.arguments.unwrap_or_default().into());
        let answer = context
            .ct
            .run_until_cancelled(call)
            .await
            .unwrap_or_else(|| Err(anyhow::anyhow!("it was cancelled")));
        Ok(match answer {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(crate::describe(&error))]),
        }
        .into())
    }
}
